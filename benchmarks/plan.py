"""What one run of the comparison can be asked to do."""

from enum import StrEnum


class Server(StrEnum):
    HEADWAY = "headway"
    LLAMA_CPP = "llama.cpp"
    VLLM = "vllm"

    @property
    def display_name(self) -> str:
        return {"headway": "Headway", "vllm": "vLLM"}.get(self.value, self.value)


class Model(StrEnum):
    DENSE = "dense"
    EXPERTS = "experts"
    HYBRID = "hybrid"
    Q8 = "q8"
    BF16 = "bf16"

    @property
    def display_name(self) -> str:
        return {
            "dense": "SmolLM2-1.7B, Q4_K_M",
            "experts": "granite-3.1-1b-a400m, Q4_K_M",
            "hybrid": "Qwen3.5-0.8B's shape, Q4_K_M",
            "q8": "SmolLM2-1.7B, Q8_0",
            "bf16": "SmolLM2-1.7B, BF16",
        }[self.value]


class Load(StrEnum):
    LONE = "lone"
    SIXTEEN = "16-streams"
    LONG = "long"
    URGENT = "urgent"
    CHATS = "chats"
    SIXTEEN_CHATS = "16-chats"
    URGENT_CHATS = "urgent-chats"

    @property
    def is_real_text(self) -> bool:
        """Replies to random prompts repeat themselves, so the other loads run without drafts."""
        return self in (Load.CHATS, Load.SIXTEEN_CHATS, Load.URGENT_CHATS)

    @property
    def is_contention(self) -> bool:
        return self in (Load.URGENT, Load.URGENT_CHATS)


DEFAULT_LOADS = {
    Model.DENSE: list(Load),
    Model.EXPERTS: [Load.LONE, Load.SIXTEEN, Load.LONG, Load.URGENT, Load.CHATS],
    Model.HYBRID: [Load.LONE, Load.SIXTEEN, Load.LONG],
    Model.Q8: [Load.LONE, Load.SIXTEEN],
    Model.BF16: [Load.LONE, Load.SIXTEEN, Load.URGENT],
}
