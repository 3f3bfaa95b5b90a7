// Requests to the server. The key travels only in a header, and is kept only by this tab.

const ROOT = new URL("../../", import.meta.url);
const STORED_KEY = "headway-key";

/** An error response, as opposed to a lost connection. */
export class ApiError extends Error {
  constructor(status, error) {
    super(error?.message ?? `the reply had the status ${status}`);
    this.status = status;
    this.code = error?.code;
    this.hasErrorBody = Boolean(error);
  }
}

export const causeOf = (error) =>
  error instanceof ApiError ? error.message : "the connection to the server was lost";

export const storedKey = () => sessionStorage.getItem(STORED_KEY);
export const storeKey = (key) => sessionStorage.setItem(STORED_KEY, key);
export const forgetKey = () => sessionStorage.removeItem(STORED_KEY);

export async function request(path, options) {
  const key = storedKey() && { Authorization: `Bearer ${storedKey()}` };
  const headers = { ...key, ...options.headers };
  const response = await fetch(new URL(path, ROOT), { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error);
}

/** Yields the JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(response.status, event.error);
      yield event;
    }
  }
  throw new Error("the stream ended early");
}
