import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from benchmarks.peers.stock_pretrain import MuonAndAdamW


def test_the_peer_follows_its_schedule_once_accelerate_has_prepared_it(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes))
    optimizer = Accelerator(cpu=True).prepare(MuonAndAdamW(model, 0.01, args))
    before = [weight.clone() for weight in model.parameters()]
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0)
    model(ids := torch.arange(8)[None], labels=ids).loss.backward()
    optimizer.step()
    torch.testing.assert_close(list(model.parameters()), before, atol=0, rtol=0)
