import threading

from daskslurm.process.writer import Writer


def test_a_stalled_writer_holds_no_more_than_its_room_and_then_keeps_the_order():
    writer, thawed, written = Writer(room=10), threading.Event(), []
    writer.put(lambda: thawed.wait(60))
    taken = [writer.put(lambda number=number: written.append(number), size=4) for number in range(4)]
    writer.put(lambda: written.append("never dropped"))
    writer.wait_for_room(timeout=0.01)
    assert (taken, written) == ([True, True, False, False], [])
    thawed.set()
    writer.flush(60)
    assert written == [0, 1, "never dropped"]
