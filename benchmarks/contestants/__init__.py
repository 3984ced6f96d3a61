"""One adapter for each queue, through its public API. Each runs in its own environment."""


class Contestant:
    def __init__(self, url):
        self.url = url

    @staticmethod
    def settings(concurrency):
        """The tunings worth trying under this cap on concurrent jobs. The best one is used."""
        return [{}]

    async def install(self):
        raise NotImplementedError

    async def add(self, data):
        raise NotImplementedError

    async def add_bulk(self, payloads):
        raise NotImplementedError

    async def add_ordered(self, payloads, groups):
        """Adds jobs that must run one at a time, in order, within each one's group."""
        raise NotImplementedError

    async def start(self, handler, concurrency, **setting):
        """Starts one worker, whose `async def` handler calls `handler()`."""
        raise NotImplementedError

    def sync_adder(self):
        """A blocking `add`."""
        raise NotImplementedError

    async def pause(self):
        raise NotImplementedError

    async def resume(self):
        raise NotImplementedError
