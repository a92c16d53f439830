"""Really streams a network in torch, keeping no more than a plan allows.

Each layer sees only its cache and the new steps. Noise stands in for the steps that were dropped
and for those still to come, and a layer gives out the steps that the noise ahead does not change.
"""

from math import inf

import torch

from convcalc.graph import TensorId
from convcalc.verify.real_layers import RealLayer, Setup


class Streamer:
    def __init__(self, report):
        torch.manual_seed(0)
        self.network, self.graph = report.network, report.network.graph
        setup = Setup(False, 1, torch.float64)
        self.layers = [
            RealLayer.of(node, fitted, setup, {})
            for node, fitted in zip(self.graph.nodes, self.network.fitted, strict=True)
        ]
        self.whole = {TensorId(0): torch.randn(self.network.input, dtype=torch.float64)}
        for index in self.graph.layers:
            node = self.graph.nodes[index]
            if node.mask and not node.sources:
                values = torch.from_numpy(node.mask()).double().nan_to_num(0.5)
                self.whole[TensorId(index)] = values.expand(self.network.fitted[index].fit.shape)
            else:
                self.whole |= self.layers[index]([self.whole[s] for s in node.sources]).tensors(
                    index
                )

    def axis(self, tensor):
        return self.network.reads.places(tensor).axes[self.network.time]

    def length(self, tensor):
        return self.whole[tensor].size(self.axis(tensor))

    def streams(self, plan, less=None):
        """Whether every layer gives what it gives on the whole. `less` keeps one step fewer."""
        total = self.length(TensorId(0))
        ends = [*range(plan.first_chunk, total, plan.chunk), total]
        assert len(ends) > 3
        self.done, self.states = dict.fromkeys(self.whole, 0), {}
        self.values = {tensor: value.clone() for tensor, value in self.whole.items()}
        self.outputs = []  # how many the network had given after each chunk
        for end in ends:
            before, self.done[TensorId(0)] = dict(self.done), end
            for index in self.graph.layers:
                if self.network.reads.depends(TensorId(index)):
                    self._advance(index, plan[self.graph.nodes[index].name], before, less)
            self.outputs.append(self.done[self.graph.output])
        return all(torch.allclose(self.values[t], self.whole[t], 1e-7, 1e-9) for t in self.whole)

    def _advance(self, index, kept, before, less):
        made, sources = TensorId(index), self.graph.nodes[index].sources
        if kept.state:
            return self._carry(made, sources[0], before[sources[0]], kept)
        results = []
        for scale in (9, -7):
            inputs = []
            for source in sources:
                name = self.graph.name_of(source)
                steps = kept.delay.get(name, kept.cache)
                steps -= less == (kept.name, name if name in kept.delay else None)
                first = 0 if steps == inf else max(before[source] - steps, 0)
                inputs.append(self._seen(source, first, scale))
            results.append(self.layers[index](inputs).output.movedim(self.axis(made), 0))
        unsure = ~torch.isclose(*results, 1e-12, 1e-12).reshape(len(results[0]), -1).all(1)
        start = self.done[made]
        stop = self.done[made] = start + int((unsure[start:].cumsum(0) == 0).sum())
        self.values[made].movedim(self.axis(made), 0)[start:stop] = results[0][start:stop]

    def _seen(self, source, first, scale):
        x = self.values[source].clone()
        if self.network.reads.depends(source):
            steps = x.movedim(self.axis(source), 0)
            noise = (
                torch.rand(steps.shape, generator=torch.Generator().manual_seed(source.node)) + 1
            )
            steps[:first] = 9 * noise[:first]
            steps[self.done[source] :] = scale * noise[self.done[source] :]
        return x

    def _carry(self, made, source, start, kept):
        axis, layer = self.axis(source), self.layers[made.node]
        count = self.done[source] - start
        if count:
            new, state = self.values[source].narrow(axis, start, count), self.states.get(made)
            if layer.layer.states:
                with torch.no_grad():
                    y, self.states[made] = layer.module()(new, state)
            else:
                y = new.cumsum(axis) + (0 if state is None else state)
                self.states[made] = y.narrow(axis, count - 1, 1)
            state = self.states[made]
            real = [tuple(one.shape) for one in (state if type(state) is tuple else [state])]
            assert real == list(kept.state.values())
            self.values[made].narrow(axis, start, count).copy_(y)
        self.done[made] = self.done[source]

    def spare_steps(self, plan):
        """The caches and delays that could do with one step less. There should be none."""
        finite = [(k.name, None) for k in plan.layers if 0 < k.cache < inf]
        finite += [(k.name, source) for k in plan.layers for source in k.delay]
        return [one for one in finite if self.streams(plan, less=one)]
