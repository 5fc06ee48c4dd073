"""How much ordinary text is masked by mistake: `python -m tests.benchmarks.masking gpt-4o-airline.json`.

The file is one of tau-bench's `historical_trajectories`. Its conversations hold no secret, so each mask is a mistake.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import django


def main(path):
    from agentdebug.masking import mask, repeats
    from agentdebug.masking.secret_values import secrets_in

    conversations = [run["traj"] for run in json.loads(Path(path).read_text())]
    changed = []
    for messages in conversations:
        with repeats.hiding(partial(secrets_in, messages)):
            changed += [shown for message in messages if (shown := mask(message)) != message]
    print(*changed, f"{len(changed)} of {sum(map(len, conversations))} messages were changed by masking.", sep="\n")


if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "agentdebug.settings")
    django.setup()
    main(sys.argv[1])
