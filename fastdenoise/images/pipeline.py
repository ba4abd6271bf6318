"""Reading, transforming and writing the files of a plan.

While the caller's thread transforms a page, two other threads read the next page and write the previous one.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fastdenoise._atomic import replace_atomically
from fastdenoise.images.codecs.base import ImageFile
from fastdenoise.images.errors import ImageError, attribute_errors_to, create_image_error, is_out_of_memory
from fastdenoise.images.page import Page
from fastdenoise.images.planning import Job, Plan, check_replaceable, get_file_identity
from fastdenoise.images.reading import open_image

# A larger page is written before the next is read, so memory is bounded by one such page and two smaller ones.
MAX_OVERLAPPED_BYTES = 200 * 10**6

type PageTransform = Callable[[ImageFile, int, Page], None]
"""Takes the file, the page's index and the page, whose pixels it changes or replaces."""


@dataclass(frozen=True)
class Outcome:
    """The result of `denoise_files` for one file."""

    source: Path
    target: Path
    error: str | None = None
    """Why `target` was not written, naming the file."""
    notes: tuple[str, ...] = ()
    """What differs between `source` and `target`, other than pixel values, and where denoising backed off."""


class _FileTask:
    """After an error, the remaining steps of a task do nothing but release its files."""

    def __init__(self, job: Job, plan: Plan, written: set[tuple[int, int]]) -> None:
        self._job, self._plan, self._written = job, plan, written
        self._input_stack, self._output_stack = ExitStack(), ExitStack()
        self._image: ImageFile
        self._output: BinaryIO | None = None
        self._error: str | None = None  # not the exception, whose traceback would keep pages in memory

    def read_pages(self) -> Iterator[Page]:
        job = self._job
        try:
            with attribute_errors_to(job.source):
                if job.unsupported_reason:
                    raise ValueError(job.unsupported_reason)
                check_replaceable(job.target, self._plan.overwrite)
                self._image = self._input_stack.enter_context(open_image(job.source, as_float=self._plan.as_float))
            for page in self._image.read_pages():
                if self._error:
                    return
                yield page
                del page
        except ImageError as error:
            self._error = self._error or str(error)

    def is_last_page(self, index: int) -> bool:
        return index == self._image.page_count - 1

    def transform_page(self, transform: PageTransform, index: int, page: Page) -> None:
        try:
            if not self._error:
                transform(self._image, index, page)
        except Exception as error:
            if not isinstance(error, ValueError) and not is_out_of_memory(error):
                raise
            self._error = str(create_image_error(self._job.source, error))

    def write_page(self, page: Page) -> None:
        self._run_write_step(lambda: self._image.write_page(self._get_output(), page))

    def finish(self) -> Outcome:
        self._run_write_step(self._commit_output)
        self.close()
        notes = () if self._error else tuple(self._image.notes)
        return Outcome(self._job.source, self._job.target, self._error, notes)

    def close(self) -> None:
        """Discards the output unless it was committed."""
        self._input_stack.close()
        with suppress(OSError):  # flushing fails again on a full disk
            self._output_stack.__exit__(InterruptedError, InterruptedError(), None)

    def _run_write_step(self, step: Callable[[], None]) -> None:
        try:
            if not self._error:
                with attribute_errors_to(self._job.source, f"cannot write {self._job.target}: "):
                    step()
        except ImageError as error:
            self._error = str(error)

    def _get_output(self) -> BinaryIO:
        if self._output is None:
            job, stack = self._job, self._output_stack
            temporary = stack.enter_context(
                replace_atomically(job.target, overwrite=self._plan.overwrite, sources=[job.source])
            )
            self._output = stack.enter_context(temporary.open("r+b"))
        return self._output

    def _commit_output(self) -> None:
        target = self._job.target
        self._image.finish_writing(self._get_output())
        if target.exists() and get_file_identity(target) in self._written:
            raise ValueError("it is already the result of another input")
        self._output_stack.close()
        self._written.add(get_file_identity(target))


def transform_files(plan: Plan, transform: PageTransform) -> Generator[Outcome]:
    """Yields the outcome of each job, in order. A file that fails does not stop the others."""
    open_tasks: set[_FileTask] = set()
    with ExitStack() as stack:
        stack.callback(_close_tasks, open_tasks)
        items = stack.enter_context(closing(_read_items(plan, open_tasks)))
        reader = stack.enter_context(ThreadPoolExecutor(1, "fastdenoise-reader"))
        writer = stack.enter_context(ThreadPoolExecutor(1, "fastdenoise-writer"))

        def write_item(task: _FileTask, page: Page | None, is_last: bool) -> Outcome | None:
            if page is not None:
                task.write_page(page)
            if not is_last:
                return None
            outcome = task.finish()
            open_tasks.remove(task)
            return outcome

        pending_write: Future[Outcome | None] | None = None
        pending_read = reader.submit(next, items, None)
        while item := pending_read.result():
            task, index, page, is_last = item
            is_overlapped = page is None or page.pixels.nbytes <= MAX_OVERLAPPED_BYTES
            if is_overlapped:
                pending_read = reader.submit(next, items, None)
            if page is not None:
                task.transform_page(transform, index, page)
            previous_outcome = pending_write and pending_write.result()
            pending_write = writer.submit(write_item, task, page, is_last)
            if previous_outcome:
                yield previous_outcome
            if not is_overlapped:
                del item, page, pending_read
                pending_write.result()
                pending_read = reader.submit(next, items, None)
        if pending_write and (outcome := pending_write.result()):
            yield outcome


def _close_tasks(tasks: set[_FileTask]) -> None:
    for task in tasks:
        task.close()


def _read_items(plan: Plan, open_tasks: set[_FileTask]) -> Generator[tuple[_FileTask, int, Page | None, bool]]:
    """Yields (task, page index, page, whether it is the task's last item). The page is None after an error."""
    written: set[tuple[int, int]] = set()
    for job in plan.jobs:
        open_tasks.add(task := _FileTask(job, plan, written))
        index, is_last = 0, False
        for page in task.read_pages():
            is_last = task.is_last_page(index)
            yield task, index, page, is_last
            index += 1
            del page
        if not is_last:
            yield task, index, None, True
