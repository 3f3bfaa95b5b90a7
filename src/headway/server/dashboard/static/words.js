// How numbers and classes are written.

/** The best first. The server numbers them from -1. */
export const CLASSES = ["interactive", "normal", "bulk"];

export const number = (n) => n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 });

export const counted = (n, noun, plural = `${noun}s`) => `${number(n)} ${n === 1 ? noun : plural}`;

/** From seconds since the epoch, in the reader's time zone. */
export const moment = (seconds) =>
  new Date(1000 * seconds).toLocaleString("en", {
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    hourCycle: "h23",
  });

export function duration(seconds) {
  if (seconds < 0.9995) return `${number(seconds * 1000)} ms`;
  if (seconds < 100) return `${number(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return `${number(seconds / 3600)} h`;
}
