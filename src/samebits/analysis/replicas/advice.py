"""What to do about each fault, in the terms of the framework in use."""

from __future__ import annotations

_IF_LOCAL = " If each rank is meant to have its own, pass --local '{name}'."

# By fault, then by framework. None stands for plain PyTorch, and for a framework that needs no words of its own.
_ADVICE: dict[str, dict[str | None, str]] = {
    "start": {
        None: "Give every rank the same seed while the model is built, or call dist.broadcast(p.data, src=0) for each "
        "weight afterwards. Seed by rank only after that.",
    },
    "start-ddp": {
        None: "DDP copies the first rank's weights once, as it wraps the model. Make and initialise every weight "
        "before that, and leave init_sync on.",
        "accelerate": "The first process's weights are copied once, in accelerator.prepare(model). Make and initialise "
        "every weight before that call.",
        "lightning": "The first process's weights are copied once, before on_train_start. Make and initialise every "
        "weight in __init__, setup() or configure_model().",
        "transformers": "The first process's weights are copied once, as trainer.train() begins. Make and initialise "
        "every weight before that, and not in a callback.",
    },
    "start-dtensor": {
        None: "fully_shard and DTensor.from_local do not broadcast. Give every rank the same seed while the model is "
        "built, or load one checkpoint on all of them. Seed by rank only after that.",
    },
    "start-fsdp": {None: "Pass sync_module_states=True, or give every rank the same seed while the model is built."},
    "bypassed": {
        None: "Call the DistributedDataParallel wrapper itself, not its .module or the model that it was given. Move "
        "whatever else the loss needs into the model's forward().",
        "accelerate": "Train with the model that accelerator.prepare() returns. Keep unwrap_model() and .module for "
        "saving and generation.",
        "lightning": "Compute the loss within training_step, and with manual optimization call "
        "self.manual_backward(loss), not loss.backward(). With Fabric, call the model that fabric.setup() returns.",
        "transformers": "In compute_loss and training_step, call the `model` argument, not self.model or model.module.",
    },
    "no-sync": {
        None: "Run the last microbatch of each step, both its forward and its backward pass, outside no_sync().",
        "accelerate": "Use `with accelerator.accumulate(model)` and the optimizer that prepare() returns, or run the "
        "last microbatch of each step outside accelerator.no_sync().",
        "lightning": "Leave accumulation to Trainer(accumulate_grad_batches=N), or run the last microbatch of each "
        "step outside block_backward_sync(), toggled_model(sync_grad=False) and no_backward_sync().",
        "transformers": "Leave accumulation to TrainingArguments(gradient_accumulation_steps=N), and remove no_sync().",
    },
    "late": {
        None: "Add or unfreeze it before wrapping the model, or wrap the model anew afterwards.",
        "accelerate": "Add or unfreeze it before accelerator.prepare(model), or prepare the model anew afterwards.",
        "lightning": "Add or unfreeze it in __init__, setup() or configure_model(). To hold it back at first, leave "
        "requires_grad on and give it a learning rate of 0.",
        "transformers": "Add or unfreeze it before trainer.train(). To hold it back at first, leave requires_grad on "
        "and give it a learning rate of 0.",
    },
    "outside": {
        None: "Make it a part of the model that DistributedDataParallel wraps, or all-reduce its gradient before each "
        "step." + _IF_LOCAL,
        "accelerate": "Make it a part of a model that goes through accelerator.prepare(), and use the model that this "
        "returns." + _IF_LOCAL,
        "lightning": "Make it an attribute of the LightningModule, in __init__ or setup()." + _IF_LOCAL,
        "transformers": "Make it a part of the model that the Trainer is given." + _IF_LOCAL,
    },
    "unreduced": {
        None: "All-reduce this gradient on every rank between the last backward pass and each step, and wait for the "
        "result." + _IF_LOCAL,
    },
    "unfinished": {
        None: "Look for weights that the loss does not use (pass find_unused_parameters=True), for a second backward "
        "pass after one forward pass, and at any communication hook.",
    },
    "skipped": {
        None: "Decide together: all-reduce the flag or the loss, and let every rank skip or none.",
        "accelerate": "Decide together, with accelerator.set_trigger() and check_trigger(), or on "
        "accelerator.reduce(loss).",
        "lightning": "Decide together, with self.trainer.strategy.reduce_boolean_decision(flag).",
    },
    "settings": {
        None: "Compute it from values that all ranks have in common, step the scheduler on every rank, and all-reduce "
        "any metric that it is given.",
        "accelerate": "Compute it from values that all processes have in common, step the scheduler outside "
        "is_main_process, and give it metrics from accelerator.reduce().",
        "lightning": "Compute it from values that all processes have in common, outside rank_zero_only, and log the "
        "scheduler's monitor with sync_dist=True.",
        "transformers": "Give every process the same TrainingArguments, and change the optimizer outside "
        "is_world_process_zero.",
    },
    "one-rank": {
        None: "Run this line on every rank, or broadcast the result afterwards.",
        "accelerate": "Run this line on every process, outside is_main_process, or pass the result through "
        "accelerate.utils.broadcast().",
        "lightning": "Run this line on every process, outside rank_zero_only and is_global_zero, or pass the result "
        "through self.trainer.strategy.broadcast().",
        "transformers": "Run this line on every process, outside is_world_process_zero.",
    },
    "value": {None: "Give it the same value on every rank: all-reduce whatever it is computed from."},
    "draw": {None: "Draw from a generator that has the same seed on every rank, or do it before the all-reduce."},
    "delivered": {
        None: "Check that it is an all-reduce, over all the ranks that share the tensor, and that it is waited for.",
    },
    "kernel": {
        None: "Give every rank the same thread count and kind of device, and try "
        "torch.use_deterministic_algorithms(True).",
    },
    "corruption": {
        None: "Look for what writes to this memory behind torch's back: ctypes, a NumPy view, an extension, another "
        "thread. If nothing does, suspect that rank's memory or device, and run on another node.",
    },
    "unknown": {None: "Check again: a difference that comes and goes may show in the next trace."},
}


def advice_on(fault: str, framework: str | None, name: str) -> str:
    words = _ADVICE[fault]
    return words.get(framework, words[None]).format(name=name.rpartition(".")[0] or name)
