"""`snugfit train`, or eager PyTorch, taking a step for each line that it reads."""

import os
import sys
import time
from typing import Any
from weakref import WeakSet

from processes import answer


def eager(name: str, method: str) -> None:
    import peft
    import torch
    import transformers
    from workloads import adamw

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if method != "--full":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer, ids = adamw(model.train()), torch.randint(40000, (2, 512))
    answer()
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        answer(seconds=time.perf_counter() - start, loss=loss.item())


def command(cold: bool, arguments: list[str]) -> None:
    from snugfit.cli import app
    from snugfit.display import libraries

    libraries.quieten()
    from snugfit import native
    from snugfit.display.reporter import ConsoleReporter
    from snugfit.training import job_planning
    from snugfit.weights.storage import File

    read, read_in_parallel, fit, files = File.read, native.read, job_planning.fit, WeakSet()

    def read_and_evict(file: File, offset: int, target: memoryview) -> None:
        read(file, offset, target)
        files.add(file)
        os.posix_fadvise(file.descriptor, offset, len(target), os.POSIX_FADV_DONTNEED)

    def read_in_parallel_and_evict(descriptor: int, offset: int, out: Any) -> bool:
        is_done = read_in_parallel(descriptor, offset, out)
        os.posix_fadvise(descriptor, offset, out.nbytes, os.POSIX_FADV_DONTNEED)
        return is_done

    def wait_for_turn(**facts: object) -> None:
        # No one else's step is to pay for this one's writes.
        os.sync()
        for file in files:
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        answer(**facts)
        sys.stdin.readline()

    def plan_and_wait(*given: object) -> object:
        plan, evaluator = fit(*given)
        wait_for_turn(written_bytes=plan.written_bytes)
        return plan, evaluator

    if cold:
        File.read, native.read = read_and_evict, read_in_parallel_and_evict
    job_planning.fit = plan_and_wait
    ConsoleReporter.say = lambda *_: None
    ConsoleReporter.progress = lambda _self, metrics, *_: wait_for_turn(
        seconds=metrics.step_seconds, loss=metrics.loss
    )
    sys.argv[1:] = ["train", *arguments]
    app.main()


if __name__ == "__main__":
    if sys.argv[1] == "eager":
        eager(*sys.argv[2:])
    else:
        command(sys.argv[1] == "cold", sys.argv[2:])
