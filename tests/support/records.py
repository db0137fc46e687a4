"""A view that tests of the cores fill by hand."""

import msgspec

from mesh.core import declare
from mesh.core.draft import Draft
from mesh.core.records import Copy, CopyState, Pod, PodState
from mesh.core.view import View
from mesh.resources import parse
from mesh.store.protocol import Delete, Put
from tests.simulator.store import Store


class Records:
    def __init__(self):
        self.view, self.store = View(), Store()
        self.store.on_commit = lambda author, items: self.view.apply(items)

    def commit(self, draft):
        if holds := self.store.holds(draft.compares.values()):
            self.store.write("test", draft.ops())
        return holds

    def change(self, plan):
        result = plan(draft := Draft(self.view, 0))
        assert self.commit(draft)
        return result

    def apply(self, manifest):
        spec = parse(manifest)
        self.change(lambda draft: declare.apply(draft, manifest, spec))
        return spec

    def delete(self, kind, name):
        assert self.change(lambda draft: declare.delete(draft, kind, name))

    def put(self, table, id, record):
        key = table.key(id)
        self.store.write("test", [Put(key, msgspec.json.encode(record)) if record else Delete(key)])

    def pod(self, id, state=PodState.READY, runtime="main", capacity_bytes=100, life=1):
        self.put(self.view.pods, id, Pod(runtime, f"{id}-{life}", id, state, 0, capacity_bytes, 10))

    def copy(self, model_id, pod_id, state=CopyState.LOADED, **fields):
        incarnation = self.view.pods.get(pod_id).incarnation
        generation = self.view.models.rows[model_id].created
        copy = Copy(state, incarnation, generation, 0, **fields)
        self.put(self.view.copies, (model_id, pod_id), copy)
