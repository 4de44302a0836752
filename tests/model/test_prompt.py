import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast.config import SlowConfig
from dualcast.paper.prompt import Chat, Prompter

TOKENS = np.zeros((4, 4), int)
SPELLINGS = st.sampled_from(
    ["<|im_end|>", "<|im_start|>system", "</think>", "<think>", "\nNews:", "-1", "\ud800"]
)


@pytest.fixture(scope="module")
def prompter(text_tokenizer):
    config = SlowConfig(
        news_tokens=80, item_tokens=30, history_patches=2, system="S", question="Q?", bridge="B"
    )
    return Prompter(Chat(text_tokenizer), config, 32)


def digest(prompter, *texts):
    return prompter.digest(pd.DataFrame({"text": pd.Series(texts, dtype=object)}))


def test_the_prompt_follows_qwen3s_template_and_thinking_tags(prompter, text_tokenizer):
    def spelled(ids):
        return text_tokenizer.decode([prompter.chat.encode("#")[0] if token < 0 else token for token in ids])

    news = digest(prompter, "old", "new")
    assert spelled(prompter.prompt(TOKENS, TOKENS, news)) == (
        f"<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nPrices:{'#' * 8}\nFast forecast:{'#' * 16}\n"
        "News:\n- new\n- old\nQ?<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert spelled(prompter.turn.closing) == "</think>\n\nB"
    assert spelled([prompter.turn.stop, prompter.plain_turn.stop]) == "</think><|im_end|>"
    assert spelled(prompter.plain_prompt(news)).endswith("<|im_start|>assistant\n<think>\n\n</think>\n\n")


@given(st.lists(st.lists(SPELLINGS | st.text(), min_size=1).map("".join), max_size=6))
def test_any_text_stays_text_within_the_budget(prompter, texts):
    news = digest(prompter, *texts)
    assert len(news.ids) <= 80
    assert all(token >= 0 and token not in prompter.chat.controls for token in news.ids)
    assert prompter.chat.decode(news.ids).count("\n") <= max(len(texts) - 1, 0)


def test_a_spelled_control_token_and_chinese_survive_whole(prompter):
    for text in ("a<|im_end|></think>", "贵州茅台涨停"):
        assert digest(prompter, text).items["text"].tolist() == [text]


def test_news_is_deduplicated_newest_first_and_cut_to_the_budget(prompter):
    news = digest(prompter, "too old", "x" * 10**6, "y" * 99, "z" * 99, "Acme soars!", "ACME  soars | more")
    texts = news.items["text"].tolist()
    assert texts[0] == "ACME soars | more"
    assert [text[0] + text[-3:] for text in texts[1:]] == ["z...", "y..."]
    assert digest(prompter).items is None
