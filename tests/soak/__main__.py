import logging
import sys
import time

import click

from tests.soak.run import shuffled_faults
from tests.soak.upgrade import UpgradingSoak


@click.command()
@click.option("--seed", default=1, show_default=True)
@click.option("--jobs", default=1_000_000, show_default=True)
@click.option("--faults", default=104, show_default=True)
def main(seed, jobs, faults):
    """The long soak. Exits 1 if any promise was broken."""
    logging.basicConfig(level="ERROR")
    began = time.monotonic()
    figures, violations = UpgradingSoak(seed, jobs, shuffled_faults(seed, faults)).run()
    for name, value in {**figures, "seconds": round(time.monotonic() - began)}.items():
        click.echo(f"{name}: {value}")
    for kind, cases in violations.items():
        click.echo(f"VIOLATION, {kind}: {len(cases)}, such as {cases[:5]}")
    click.echo("Some promises were broken." if violations else "Every promise held.")
    sys.exit(bool(violations))


main()
