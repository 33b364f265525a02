"""What to do about each kind of lost state, and about a job that did not resume, in each framework's terms."""

from __future__ import annotations

from ...model.resume import Mismatch, Part, Trait
from .checkpoints import Checkpoint, Moment

_STATE_DICT = "Save its state_dict() in the checkpoint, and call load_state_dict() on the very object that trains on."
_LOADER = (
    "Use torchdata's StatefulDataLoader and save its state_dict(). Or seed each epoch's order from the epoch's number, "
    "save the number of batches done, and skip those before you restore the generators."
)
_EPOCHS = {
    Trait.GLOBAL_SHUFFLE: (
        "The loader shuffles with torch's global generator, so save torch.get_rng_state(), and call "
        "torch.set_rng_state() just before the epoch begins."
    ),
    Trait.OWN_GENERATOR: "Save the state of the loader's generator, or seed it from the epoch's number.",
    Trait.EPOCH_NUMBER: "Give set_epoch() the epoch's true number.",
    Trait.PERSISTENT_WORKERS: (
        "Persistent workers keep generators that no checkpoint holds, and new ones take a seed from the main process: "
        "set persistent_workers=False, also for evaluation."
    ),
}
_DATASET = (
    "Save what the dataset and the sampler keep from one epoch to the next, or derive it from the epoch's number."
)
_OWN = "Save it in the checkpoint, and set it again on resuming."
_SET_BY_RESUMING = (
    "Training does not change it, so it is the start of a resumed run that gives it another value. If it says where to "
    "go on, apply it only once, as by resetting it after the first epoch. Otherwise save it, and set it again."
)
_PLAIN = {
    Part.WEIGHTS: "Save this module's state_dict(), and load all of it, with strict=True.",
    Part.BUFFERS: "Save and load this module's state_dict(). A buffer is in that unless it has persistent=False.",
    Part.MODULE_ATTRIBUTE: (
        "It is not in state_dict(). Set it again on resuming, or make it a buffer, or use get_extra_state()."
    ),
    Part.OPTIMIZER: f"{_STATE_DICT} An optimizer that is built again after the load starts empty.",
    Part.SETTINGS: (
        "Save after scheduler.step(), not before. Build the optimizer and its scheduler first, and then load both."
    ),
    Part.SCHEDULER: f"{_STATE_DICT} Save after its step(), and build it before you load the optimizer.",
    Part.SCALER: _STATE_DICT,
    Part.GRADIENTS: "Save only right after an optimizer's step; or save each weight's .grad, and set it again.",
    Part.SAMPLER: "Save it, or derive it from the saved epoch, as in sampler.set_epoch(epoch).",
    Part.BUCKETS: (
        "A new DDP wrapper sorts its buckets only after its first backward pass, and on more than two ranks that "
        "changes the rounding. On resuming, make one forward and backward pass and zero the gradients, then load."
    ),
    Part.ATTRIBUTE: _OWN,
    Part.VARIABLE: _OWN,
    Part.BATCHES: _LOADER,
    Part.POSITION: "Save the position of the first batch that has not been trained on, and begin exactly there.",
}
_GENERATORS = {
    "torch's": "torch.get_rng_state(), and call torch.set_rng_state()",
    "CUDA's": "torch.cuda.get_rng_state(), and call torch.cuda.set_rng_state()",
    "NumPy's": "numpy.random.get_state(), and call numpy.random.set_state()",
    "Python's": "random.getstate(), and call random.setstate()",
}
# What a Checkpointer must be given, so as to keep each part. Empty if nothing.
_TO_GIVE = {
    Part.WEIGHTS: "the module",
    Part.BUFFERS: "the module",
    Part.MODULE_ATTRIBUTE: "the module, with this as a buffer or in get_extra_state()",
    Part.OPTIMIZER: "the optimizer",
    Part.SETTINGS: "the optimizer and its scheduler, and save after scheduler.step()",
    Part.SCHEDULER: "the scheduler, and save after its step()",
    Part.SCALER: "the scaler",
    Part.GENERATOR: "the generator",
    Part.GRADIENTS: "",
    Part.BUCKETS: "",
    Part.SAMPLER: "the DataLoader",
    Part.BATCHES: "the DataLoader",
    Part.POSITION: "the DataLoader, or a dict that holds the position",
    Part.ATTRIBUTE: "a dict that holds this, or an object with state_dict()",
    Part.VARIABLE: "a dict that holds this",
}
_RESTORE_LAST = (
    "Call save() at the end of a step, and restore() as the last thing before the loop: what the program draws, builds "
    "or sets after that counts. A CheckpointWarning in the job's output may say more."
)
_PRIVATE_GENERATOR = "its state (get_state(), getstate() or bit_generator.state), and set it"
# By framework and cause. The key "" is for the user's own objects.
_IN_FRAMEWORK = {
    "lightning": {
        "state-rng": (
            "Lightning saves no generator. Save their states in on_save_checkpoint(), keep them in "
            "on_load_checkpoint(), and set them before the next batch is fetched. Simpler: reseed from the epoch's "
            "and the step's number, and give the DataLoader a generator that is seeded from the epoch's."
        ),
        "state-data": (
            "Lightning does not restore the position of a plain DataLoader. Use torchdata's StatefulDataLoader, whose "
            "state it saves, or save only at the end of an epoch."
        ),
        "": "Save it in on_save_checkpoint(), and set it in on_load_checkpoint(); in a callback, use state_dict().",
    },
    "transformers": {
        "state-rng": (
            "The Trainer saves the global generators after it has fetched a batch ahead, and saves no private ones. "
            "Let the collator and the dataset seed a generator from each example and the epoch, or set "
            'save_strategy="epoch".'
        ),
        "state-data": (
            "The Trainer fetches a batch ahead, and on resuming makes that batch again with other random numbers. "
            "Let the collator and the dataset seed a generator from each example and the epoch, or set "
            'save_strategy="epoch". Leave ignore_data_skip off.'
        ),
        "state-optimizer": "Leave save_only_model off, and resume with trainer.train(resume_from_checkpoint=...).",
        "state-scheduler": "Leave save_only_model off, and resume with trainer.train(resume_from_checkpoint=...).",
        "": "Keep it in a callback that is an ExportableState, and set restore_callback_states_from_checkpoint=True.",
    },
    "accelerate": {
        "state-rng": (
            "load_state() sets only the global generators, and fetching or skipping batches draws from them again. "
            "Give the DataLoader a generator of its own, and pass other generators to register_for_checkpointing()."
        ),
        "state-data": (
            "Skip the batches done with accelerator.skip_first_batches(), after loader.set_epoch(epoch). For a "
            "shuffled loader, pass DataLoaderConfiguration(use_seedable_sampler=True)."
        ),
        "state-scheduler": "Pass the scheduler to accelerator.prepare() or to register_for_checkpointing().",
        "": "Give an object state_dict() and load_state_dict() for it, and pass that to register_for_checkpointing().",
    },
}
_HOW_TO_RESUME = {
    "samebits": "With a Checkpointer none are needed: have the job call restore(), and go on from the step it returns.",
    "lightning": "Have it pass that path to trainer.fit(ckpt_path=...).",
    "transformers": "Have it pass that path to trainer.train(resume_from_checkpoint=...).",
    "accelerate": "Have it pass that path to accelerator.load_state().",
}
SAVE_SOONER = (
    "Raise --steps beyond the first checkpoint, or pass the job's own option to save every few steps: save_steps for "
    "the Transformers trainer, ModelCheckpoint(every_n_train_steps=...) for Lightning."
)


def advice_for(mismatch: Mismatch, cause: str, checkpoint: Checkpoint) -> str:
    """A framework's loop has a way of its own to resume, which a Checkpointer would not be part of."""
    if mismatch.is_fixed:
        return _SET_BY_RESUMING
    give = _TO_GIVE[mismatch.part]
    if mismatch.part is Part.GENERATOR and mismatch.holder.partition(" ")[0] in _GENERATORS:
        give = ""
    if checkpoint.framework == "samebits":
        return f"Give the Checkpointer {give}. {_RESTORE_LAST}" if give else _RESTORE_LAST
    by_hand = _by_hand(mismatch, cause, checkpoint)
    if checkpoint.framework in ("lightning", "transformers"):
        return f"{by_hand} In a loop of your own, samebits.Checkpointer does this for you."
    keeps = f"if you give it {give}" if give else "by itself"
    return f"Save and resume with samebits.Checkpointer, which keeps this {keeps}. Or, by hand: {by_hand}"


def _by_hand(mismatch: Mismatch, cause: str, checkpoint: Checkpoint) -> str:
    is_own = mismatch.part in (Part.ATTRIBUTE, Part.VARIABLE, Part.MODULE_ATTRIBUTE)
    if advice := _IN_FRAMEWORK.get(checkpoint.framework or "", {}).get("" if is_own else cause):
        return advice
    if "rounded" in mismatch.detail:
        return "Save it in the dtype that it is trained in."
    if mismatch.part is Part.BATCHES and checkpoint.moment is Moment.EPOCH_END:
        return " ".join(_EPOCHS[trait] for trait in mismatch.traits) or _DATASET
    if mismatch.part is not Part.GENERATOR:
        return _PLAIN[mismatch.part]
    if mismatch.restored:
        return (
            "Save each rank's own state, at the point of the loop where the resumed run sets it. Set it last: building "
            "a model, beginning a DataLoader's epoch and skipping batches all draw from it."
        )
    calls = _GENERATORS.get(mismatch.holder.partition(" ")[0], _PRIVATE_GENERATOR)
    return f"On each rank, save {calls} as the last thing before training goes on."


def how_to_resume(checkpoint: Checkpoint, was_told: bool) -> str:
    placeholders = "{checkpoint} stands for the checkpoint, and {checkpoint_dir} for the folder that holds it."
    if was_told:
        first = "Check that the arguments of --resume-with make the job resume."
    else:
        first = "Pass the job's arguments for resuming, as in --resume-with '--resume {checkpoint}'."
    return " ".join(filter(None, (first, _HOW_TO_RESUME.get(checkpoint.framework or ""), placeholders)))
