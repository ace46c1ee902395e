"""The training loops that people really run give eager's parameters, on compiled code."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import fulgurite

pytestmark = [pytest.mark.one_torch, pytest.mark.models]
transformers = pytest.importorskip("transformers")

VOCABULARY = 64


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def gpt2():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=2, n_positions=64, **dropouts, **tokens
    )
    return transformers.GPT2LMHeadModel(config)


def sentences(count=12):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, VOCABULARY, (5 + at,), generator=generator) for at in range(count)]


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def batches(size=3):
    rows = [{"input_ids": ids} for ids in sentences()]
    return [pad(rows[at : at + size]) for at in range(0, len(rows), size)]


def compiled(model):
    return fulgurite.lower(model).run_passes("default")


def assert_all_compiled(program, at_most):
    report = program.explain()
    unfused = report.fallbacks.keys() - {"aten.index_copy.default", "prim.full"}  # A static cache.
    assert report.fusions and not unfused and not report.graph_breaks, str(report)
    assert report.compilations <= at_most, str(report)


def kernels_launched(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name.startswith("fulgurite::") for event in profile.events())


def new_trainer(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=3,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.1,
        warmup_steps=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": ids, "unused": 0} for ids in sentences()]
    return transformers.Trainer(model, arguments, pad, train_dataset=rows, eval_dataset=rows[:6])


@pytest.mark.parametrize("way", ["backend", "program"])
def test_trainer(tmp_path, way):
    eager = new_trainer(llama(), tmp_path / "eager")
    eager.train()
    if way == "backend":
        fulgurite.register_with_accelerate()
        trainer = new_trainer(llama(), tmp_path, torch_compile_backend="fulgurite")
    else:
        trainer = new_trainer(compiled(llama()), tmp_path)
    assert kernels_launched(trainer.train) > 50
    torch.testing.assert_close(trainer.model.state_dict(), eager.model.state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(eager.evaluate()["eval_loss"])
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), eager.model.state_dict())


@pytest.mark.parametrize("way", ["backend", "program", "program inside"])
def test_lightning(tmp_path, way):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return self.model(**batch).loss

        def training_step(self, batch):
            self.log("loss", loss := self(batch))
            return loss

        def validation_step(self, batch):
            self.log("validation", self(batch), batch_size=3)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(task):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
        )
        launched = kernels_launched(lambda: trainer.fit(task, batches_of(), batches_of()))
        return launched, torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]

    batches_of = lambda: torch.utils.data.DataLoader(batches(), batch_size=None)
    _, expected = fit(Task(gpt2()))
    if way == "backend":
        fulgurite.register_with_lightning()
    launched, actual = fit(
        {
            "backend": lambda: torch.compile(Task(gpt2()), backend="fulgurite"),
            "program": lambda: compiled(Task(gpt2())),
            "program inside": lambda: Task(compiled(gpt2())),
        }[way]()
    )
    assert launched > 100
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("way", ["around", "inside"])
def test_lora(tmp_path, way):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(model, config)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for batch in batches():
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
        with model.disable_adapter():
            without = model(**batch).loss
        return model.state_dict(), [p.grad for p in model.parameters()], without

    if way == "around":
        model = program = compiled(adapted(llama()))
    else:
        model = adapted(program := compiled(llama()))
    torch.testing.assert_close(train(model), train(eager := adapted(llama())))
    assert_all_compiled(program, at_most=3)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), eager.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler_accumulation_clipping_and_a_schedule(dtype):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        # The first step overflows float16, and has to be skipped.
        scaler, scales = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-32), []
        for at, batch in enumerate(batches() * 2):
            with torch.autocast("cpu", dtype):
                loss = model(**batch).loss / 2
            scaler.scale(loss).backward()
            if at % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                optimizer.zero_grad()
                scales.append(scaler.get_scale())
        return model.state_dict(), scales

    program = compiled(gpt2())
    torch.testing.assert_close(train(program), train(gpt2()), atol=5e-4, rtol=0)
    assert_all_compiled(program, at_most=2)


def test_switching_between_train_and_eval():
    def run(compile):
        torch.manual_seed(0)
        model = compile(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU()))
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
        for x in torch.randn(3, 6, 4):
            model.train()(x).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                seen.append(model.eval()(x))
        return model, (seen, model.state_dict())

    program, actual = run(compiled)
    torch.testing.assert_close(actual, run(lambda model: model)[1])
    assert_all_compiled(program, at_most=2)


def test_checkpoints_copies_and_casts(tmp_path):
    program, batch = compiled(gpt2()), batches()[0]
    program(**batch).loss.backward()
    torch.optim.SGD(program.parameters(), lr=0.1).step()
    torch.save(program.state_dict(), tmp_path / "state")
    torch.save(program, tmp_path / "whole")
    program.save_pretrained(tmp_path)

    plain, again = gpt2(), compiled(gpt2())
    plain.load_state_dict(torch.load(tmp_path / "state"))
    again.load_state_dict(plain.state_dict())
    copies = [copy.deepcopy(program), torch.load(tmp_path / "whole", weights_only=False)]
    program.lm_head.weight.data.zero_()
    published = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in (again, published, *copies):
        torch.testing.assert_close(each(**batch).logits, plain(**batch).logits)
    assert all(each.explain().fusions for each in copies)
    assert again.to(torch.float64) is again and again.dtype == torch.float64
    torch.testing.assert_close(again(**batch).logits, plain.double()(**batch).logits)


def test_accelerate_knows_the_backend_once_it_is_registered():
    script = (
        "import accelerate, fulgurite; fulgurite.register_with_accelerate();"
        "accelerate.Accelerator(cpu=True, dynamo_backend='fulgurite')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


def test_accelerates_mixed_precision_wraps_compiled_code():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, batch = Accelerator(cpu=True, mixed_precision="bf16"), batches()[0]
    program, model = accelerator.prepare(compiled(gpt2()), gpt2())
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(program(**batch).logits, model(**batch).logits, atol=0.01, rtol=0)
    assert "bf16" in str(program) and not program.explain().graph_breaks
