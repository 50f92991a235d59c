"""Five ways to unload a transformers model and leave it alive. Each returns a weak reference."""

import functools
import weakref

import torch
from transformers import GPT2Config, GPT2LMHeadModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STATE, ERRORS, LOSSES, CALLBACKS = {}, [], [], []


def load():
    config = GPT2Config(
        n_layer=2, n_embd=256, n_head=4, vocab_size=16384, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config).to(DEVICE)


def tokens():
    return torch.ones(1, 8, dtype=torch.long, device=DEVICE)


@functools.cache
def describe(model):
    return model.num_parameters()


def in_a_cache():
    describe(model := load())
    return weakref.ref(model)


def in_an_optimiser():
    STATE[len(STATE)] = torch.optim.SGD((model := load()).parameters())
    return weakref.ref(model.lm_head.weight)


def in_a_traceback():
    try:
        (model := load())(tokens().float())
    except RuntimeError as error:
        ERRORS.append(error)
    return weakref.ref(model)


def behind_a_loss():
    LOSSES.append((model := load())(tokens(), labels=tokens()).loss)
    return weakref.ref(model.lm_head.weight)


def in_a_bound_method():
    CALLBACKS.append((model := load()).generate)
    return weakref.ref(model)
