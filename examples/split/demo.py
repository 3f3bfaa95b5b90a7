"""A model on three nodes that are each too small for it. One is killed in the middle of a reply."""

import time

import psutil

import headway
from headway import serve
from headway.testing import Cluster

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # 3.4 GB
NODE = {"memory": 3 * 10**9}
QUICK_TO_NOTICE = {"health_check_period_ms": 200, "health_check_initial_delay_ms": 0}
ASK = {
    "messages": [{"role": "user", "content": "Explain in detail why the sea has tides."}],
    "max_tokens": 64,
    "seed": 0,
}


def show_stages() -> None:
    for each in serve.status()["deployments"]:
        for replica in each["replicas"] if "layers" in each else ():
            size = psutil.Process(replica["pid"]).memory_info().rss / 1e9
            print(f"layers {each['layers']} on node {replica['node'][:8]}: {size:.2f} GB")


def main() -> None:
    with Cluster(True, NODE | {"_system_config": QUICK_TO_NOTICE}) as cluster:
        workers = [cluster.add_node(**NODE) for _ in range(2)]
        headway.init(cluster.address)
        llm = serve.run(serve.model(MODEL, stages=3, max_model_len=512, kv_cache_memory="200MB"))
        show_stages()

        def reply(kill_after: int | None = None) -> tuple[str, list[float]]:
            text, times = "", []
            for chunk in llm.chat.options(stream=True).remote(**ASK):
                text += chunk["choices"][0]["delta"].get("content") or ""
                times.append(time.monotonic())
                if len(times) == kill_after:
                    cluster.remove_node(workers[0], allow_graceful=False)
            return text, times

        calm, times = reply()
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s")
        disturbed, times = reply(kill_after=20)
        print(f"A node was killed, and the stream paused for {times[22] - times[19]:.1f} s")
        print(f"The reply is {'the same' if disturbed == calm else 'different'}: {disturbed}")
        show_stages()


if __name__ == "__main__":
    main()
