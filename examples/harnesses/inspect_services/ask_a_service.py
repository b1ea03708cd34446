"""An Inspect task with two services. Each sample's keeper has its own word, which the agent must fetch."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import exact
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def ask_the_keeper(messages, *_) -> ModelOutput:
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text.strip())
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat </dev/tcp/keeper/7000"})
    # Without it, Inspect downloads a tokenizer to count the tokens.
    output.usage = ModelUsage()
    return output


@task
def ask_a_service() -> Task:
    prompt = "Which word does port 7000 of the host `keeper` say?"
    words = ("red", "green")
    return Task(
        dataset=[Sample(prompt, id=word, target=word, metadata={"word": word}) for word in words],
        solver=[use_tools(bash(timeout=120)), generate()],
        scorer=exact(),
        model=get_model("mockllm/model", custom_outputs=ask_the_keeper),
        sandbox=("docker", "compose.yaml"),
    )
