"""The served model. Whatever samples from it or changes it is called on one thread, so no batch sees a change."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

import torch

from tapwise.core import DataError
from tapwise.dialects import DialectSettings
from tapwise.models.encoder import Encoded
from tapwise.models.vlm import Vlm
from tapwise.server.errors import RequestError
from tapwise.server.inputs import too_long
from tapwise.server.sampling import Job, JobSampler
from tapwise.server.weights import Adapter, read_weights

log = logging.getLogger(__name__)

MAX_ADAPTERS = 16


class ServedModel:
    def __init__(self, vlm: Vlm, name: str) -> None:
        self.vlm, self.name, self.path = vlm, name, vlm.settings.path
        self.version, self._label_used = "default", True
        self.adapters: dict[str, Adapter] = {}  # replaced and never changed, since the event loop reads it
        self._cached_for: Adapter | None = None
        self._offloaded = self._discarded = False

    @cached_property
    def thinking(self) -> bool | None:
        """The switch that it was trained with."""
        return DialectSettings.recorded(self.vlm.folder, "dialect").thinking

    def adapter(self, name: str | None) -> Adapter | None:
        if name is not None and name not in self.adapters:
            raise RequestError(f"No model or adapter {name!r} is loaded", 404, "model", "model_not_found")
        return None if name is None else self.adapters[name]

    def run(self, jobs: Sequence[Job]) -> None:
        """Ends every job. They all name the same adapter."""
        try:
            self._sample(jobs)
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("a batch failed")
            failure = error if isinstance(error, RequestError) else RequestError(f"The model failed: {error}", 500)
            for job in jobs:
                if not job.finish:
                    job.tell("error", failure)

    @torch.no_grad()
    def _sample(self, jobs: Sequence[Job]) -> None:
        vlm, adapter = self.vlm, self.adapter(jobs[0].options.adapter)
        if self._discarded:
            raise RequestError("The weights were discarded, as by sleep at level 2. Reload them", 503)
        if adapter is not self._cached_for:  # it may change the vision tower
            vlm.path.forget()
            self._cached_for = adapter
        ready = [(job, prompt) for job in jobs if (prompt := self._prompt(job))]
        with vlm.autocast(), adapter.applied() if adapter else nullcontext():
            for batch in vlm.path.sample_batches([prompt for _, prompt in ready], vlm.settings.sample_batch):
                if rows := [ready[i] for i in batch if self._wanted(ready[i][0])]:
                    sampler = JobSampler([job for job, _ in rows], vlm.encoder.tokenizer)
                    vlm.path.sample([prompt for _, prompt in rows], sampler)

    @staticmethod
    def _wanted(job: Job) -> bool:
        if job.aborted:
            job.tell("abort")
        return not job.aborted

    def _prompt(self, job: Job) -> Encoded | None:
        """A bad prompt ends its own job alone."""
        job.version = self.version
        if not self._wanted(job):
            return None
        self._label_used = True
        try:
            prompt = job.encode()
            if len(prompt) > (limit := self.vlm.settings.max_prompt_tokens):
                raise too_long(len(prompt), limit)
        except Exception as error:  # chat templates, image decoders and processors each raise their own kinds
            cause = "an image is damaged" if isinstance(error, DataError) else str(error)
            job.tell("error", error if isinstance(error, RequestError) else RequestError(f"Bad prompt: {cause:.300}"))
            return None
        job.prompt_ids = self.vlm.encoder.ids(prompt.keys).tolist()
        return prompt

    def label(self, version: str) -> None:
        self.version, self._label_used = version, False

    def reload(self, path: str, version: str | None) -> None:
        """A label may be set before its weights come, but one that has named replies never passes to new weights."""
        self._need_weights()
        tensors = read_weights(path, self.vlm.model)
        self._discarded = True  # stays so if the device fails part of the way through
        self.vlm.model.load_state_dict(tensors, strict=False)
        self.vlm.path.forget()
        self.path, self._discarded = path, False
        if version or self._label_used:
            self.label(version or "unlabelled")

    def load_adapter(self, name: str, path: str, replace: bool) -> None:
        self._need_weights()
        if name == self.name or (name in self.adapters and not replace):
            raise RequestError(f"{name!r} is already loaded")
        if name not in self.adapters and len(self.adapters) >= MAX_ADAPTERS:
            raise RequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one")
        self.adapters = self.adapters | {name: Adapter(path, self.vlm.model)}

    def unload_adapter(self, name: str) -> None:
        gone = self.adapter(name)
        self.adapters = {other: adapter for other, adapter in self.adapters.items() if adapter is not gone}

    def offload(self, discard: bool) -> None:
        self._offloaded, self._discarded = True, self._discarded or discard
        self.vlm.path.forget()
        self.vlm.model.to("cpu")
        torch.cuda.empty_cache()

    def onload(self) -> None:
        self.vlm.model.to(self.vlm.device)
        self._offloaded = False

    def _need_weights(self) -> None:
        if self._offloaded:
            raise RequestError("The weights are asleep. Wake them first")
