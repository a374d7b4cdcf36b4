"""Run the operator or the webhook, in a pod made by the chart."""

import argparse
import asyncio
import logging

import kopf

from stoker.operator.controller import run_controller
from stoker.operator.installation import Installation
from stoker.operator.webhook import run_webhook


def main() -> None:
    roles = {"controller": run_controller, "webhook": run_webhook}
    parser = argparse.ArgumentParser(prog="python -m stoker.operator", description=__doc__)
    parser.add_argument("role", choices=roles)
    run = roles[parser.parse_args().role]

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("aiohttp.access", "kopf.objects", "kopf.activities"):
        logging.getLogger(chatty).setLevel(logging.WARNING)

    # Each of these would need permissions that the chart does not grant.
    settings = kopf.OperatorSettings()
    settings.peering.standalone = True
    settings.posting.enabled = False
    settings.scanning.disabled = True
    asyncio.run(run(Installation.from_environment(), settings))


if __name__ == "__main__":
    main()
