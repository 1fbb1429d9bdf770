from gpu.cpu.columns import chunks, pick, write
from gpu.run import Lengths, Run
from gpu.storage import Storage
from gpu.tasks import Arrange


def arrange(task: Arrange, run: Run, storage: Storage) -> Lengths:
    items = storage.view(run.sources[0], *task.reads[0]).reshape(task.shape)
    shown = items.transpose(task.order)[task.window.as_slice].squeeze()  # a flat iterator takes at most 32 axes
    shown = shown.reshape(-1) if shown.flags.c_contiguous else shown
    for part in chunks(0, shown.size, run):
        write(storage, run.targets[0], part.start, pick(shown, part))
    return [shown.size]
