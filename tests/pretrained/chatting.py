"""A tiny chat model that has learned a few chats by heart."""

import copy
from functools import cache

import torch
import transformers

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
REQUESTS = ["Why so?", "How far?", "Who is it?", "List two.", "What now?", "Tell me all of it."]
# The two are equally likely, so the slightest change of weights can swap them.
ANSWERS = ["we can see", "you may go"]


def new_tokenizer(template=TEMPLATE):
    from tokenizers.pre_tokenizers import ByteLevel

    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    tokenizer.add_tokens(["<user>", "<assistant>", "<end>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def taught(model, answers, steps):
    tokenizer, optimizer = new_tokenizer(), torch.optim.Adam(model.parameters(), 0.01)
    tokenizer.pad_token = tokenizer.eos_token
    chats = [f"<user>{request}<end><assistant>{answer}<end>" for request in REQUESTS for answer in answers]
    batch = tokenizer(chats, padding=True, return_tensors="pt")
    for _ in range(steps):
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def chat_model():
    return copy.deepcopy(_chat_model())


@cache
def _chat_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=260, max_position_embeddings=128, eos_token_id=256, **sizes)
    return taught(transformers.LlamaForCausalLM(config), ANSWERS, 100)
