"""An article is drafted by a model, approved by a person, left to cool off, and translated.

python examples/publishing.py
"""

from dataclasses import dataclass

from conveyor_pg import Queue, SignalTimeout, Steps, Store, Worker

store = Store()
articles = Queue("articles", store=store)


@dataclass
class Draft:
    title: str
    words: int


@dataclass
class Approval:
    editor: str


def call_model(topic: str) -> Draft:
    print("the model writes a draft")  # It is slow and costs money, so it must not be repeated.
    return Draft(f"All about {topic}", 800)


@articles.task
def translate(title: str, language: str) -> str:
    return f"{title} [{language}]"


@articles.task
def publish(topic: str) -> list[str]:
    steps = Steps(pausable=True)
    draft = steps.run("draft", call_model, topic)
    try:
        steps.wait_for("approval", timeout="3d", data_type=Approval)
    except SignalTimeout:
        return []
    steps.sleep("cool-off", 0.2)
    return steps.children("pages", [translate.new(draft.title, each) for each in ("de", "fr")])


if __name__ == "__main__":
    with store:
        worker = Worker("articles", [publish, translate], store=store)
        job = publish.add("tea")
        worker.drain()
        print(articles.explain(job.id))

        print("the approval is", articles.signal(job.id, "approval", Approval("ada")))
        with worker:
            print("published:", ", ".join(publish.wait_until_finished(job, timeout=60)))
