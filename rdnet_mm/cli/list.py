"""List the shipped configs and their released weights."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """There are none."""


def run(args: Namespace) -> None:
    from rdnet_mm.weights.zoo import zoo

    models = zoo()
    width = max(map(len, models))
    print(f'{"Config":{width}}  Parameters  Released weights')
    for name, model in models.items():
        millions = model['Metadata']['Parameters'] / 1e6
        print(f'{name:{width}}  {millions:9.1f}M  {model.get("Weights", "none")}')
