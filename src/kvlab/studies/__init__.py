"""Published studies: each lists its runs, and sets what they found beside the paper's claims."""

# An out-of-memory error asks for these, so a study takes them for its remaining runs.
BATCH_SETTINGS = ("intervention.batch_tokens", "task.batch_size", "trainer.accumulate_grad_batches")


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")
