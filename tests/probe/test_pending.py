from samebits.torch_private.collectives import unfinished_in


def entry(name, number, state="scheduled"):
    fields = {"profiling_name": name, "collective_seq_id": number, "state": state}
    return fields | {"pg_id": 0, "retired": False, "is_p2p": False}


def test_the_members_of_a_finished_batch_are_not_waited_for():
    entries = [entry("nccl:all_gather", 4), entry("nccl:all_reduce", 5, "started"), entry("nccl:broadcast", 6)]
    status = {"0": {"last_completed_collective": "4"}}
    assert list(unfinished_in({"entries": entries, "pg_status": status})) == entries[1:]


def test_gloo_may_finish_a_later_call_first():
    entries = [entry("gloo:all_reduce", 4)]
    assert list(unfinished_in({"entries": entries, "pg_status": {"0": {"last_completed_collective": "5"}}})) == entries
