"""Transports that tests pass in place of a group."""

from types import SimpleNamespace

import torch

from ring_flash_attn.comm.transport import Transport


def _work(wait):
    return [SimpleNamespace(wait=wait)]


class ThroughHost(Transport):
    """Lets gloo carry GPU tensors. On a shared card that is far quicker than NCCL, whose kernels
    spin through their time slices."""

    def check_device(self, *_, **__):
        pass

    def start(self, transfers):
        staged = [x._replace(source=x.source.cpu(), target=x.target.cpu()) for x in transfers]
        works = super().start(staged)

        def wait():
            for work in works:
                work.wait()
            for transfer, arrived in zip(transfers, staged, strict=True):
                transfer.target.copy_(arrived.target)

        return _work(wait)


class Wrapper(Transport):
    """Another transport, under a new name. So it has plans of its own."""

    def __init__(self, inner, hosts=()):
        super().__init__(inner.group)
        self.inner, self.hosts, self.check_device = inner, hosts, inner.check_device

    def connect(self, device, widely=False):
        self.inner.connect(device, widely)
        self.connected |= self.inner.connected
        self.hosts = self.hosts or self.inner.hosts

    def start(self, transfers):
        return self.inner.start(transfers)


class Dawdling(Wrapper):
    """As bad as a transport may be: it spoils its targets at once, and reads its sources last."""

    def start(self, transfers):
        for transfer in transfers:
            transfer.target.view(torch.uint8).fill_(255)
        return _work(lambda: [work.wait() for work in self.inner.start(transfers)])


class Counting(Wrapper):
    """Notes each transfer's kind, and the bytes that it sends to and receives from other ranks."""

    def __init__(self, inner, hosts=()):
        super().__init__(inner, hosts)
        self.log = []

    def start(self, transfers):
        for kind, source, _, *counts in transfers:
            sizes = (sum(n for peer, n in x.items() if peer != self.rank) for x in counts)
            self.log.append((kind, *(size * source.itemsize for size in sizes)))
        return super().start(transfers)

    def all_reduce(self, x):
        self.log.append(("all_reduce", x.nbytes, x.nbytes))
        super().all_reduce(x)


class Silent(Wrapper):
    """Sends nothing, so that no thread of gloo's allocates or frees."""

    def start(self, transfers):
        return []
