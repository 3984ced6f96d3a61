"""One adapter for each queue, through its public API. Each runs in its own environment."""


class Contestant:
    started = ()  # the programs that it has started, which are ended after the measurement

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

    @staticmethod
    def process_settings():
        """The tunings worth trying for `start_processes`."""
        return []

    async def start_processes(self, processes, **setting):
        """Starts one worker, whose child processes call `marks.mark` with each payload."""
        raise NotImplementedError

    async def start_steps(self, jobs, steps, **setting):
        """Returns an async function that runs this many jobs at once, and returns their results.

        Each job sums its steps, and each step returns its own number.
        """
        raise NotImplementedError

    def sync_adder(self):
        """A blocking `add`."""
        raise NotImplementedError

    async def pause(self):
        raise NotImplementedError

    async def resume(self):
        raise NotImplementedError
