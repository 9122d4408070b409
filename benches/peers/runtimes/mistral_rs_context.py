"""Times how fast mistral.rs reads a long prompt from a GGUF file, and generates after it.

`cargo xtask bench-context` runs this.
"""

import argparse
import json
from pathlib import Path

from mistralrs import CompletionRequest, Runner, Which

WARM_UP_TOKENS = 16


def speeds(runner: Runner, prompt: int, generated: int) -> list[float]:
    # It takes no token ids, and this word is one token in any common vocabulary.
    # The first new token comes with the prompt.
    request = CompletionRequest(
        prompt=" the" * prompt,
        model="default",
        max_tokens=generated + 1,
        temperature=0,
        ignore_eos=True,
    )
    usage = runner.send_completion_request(request).usage
    return [
        usage.prompt_tokens / usage.total_prompt_time_sec,
        (usage.completion_tokens - 1) / usage.total_completion_time_sec,
    ]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt", type=int)
    parser.add_argument("generated", type=int)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()

    model = Which.GGUF(str(arguments.model.parent), arguments.model.name)
    runner = Runner(model, prefix_cache_n=0, token_source="none")
    speeds(runner, WARM_UP_TOKENS, WARM_UP_TOKENS)
    print(json.dumps({"speeds": speeds(runner, arguments.prompt, arguments.generated)}))


if __name__ == "__main__":
    main()
