"""Train and test an ELM with an unmodified LightningCLI and the settings in lightning_cli.yaml.

Flags override the file, as in: python examples/lightning_cli.py --model.swarm pso --data.fold 2
"""

from pathlib import Path

from pytorch_lightning.cli import LightningCLI

from elmtorch.lightning import ClassifierModule, FoldDataModule

CONFIG_PATH = Path(__file__).with_suffix(".yaml")


def main(arguments: list[str] | None = None) -> dict[str, float]:
    """Fit the model, and return its test metrics. ``arguments`` defaults to the command line."""
    cli = LightningCLI(
        ClassifierModule,
        FoldDataModule,
        args=arguments,
        parser_kwargs={"default_config_files": [str(CONFIG_PATH)]},
        run=False,  # without it, the script takes the subcommands fit, validate, test and predict
    )
    cli.trainer.fit(cli.model, cli.datamodule)
    (metrics,) = cli.trainer.test(cli.model, cli.datamodule)
    return dict(metrics)


if __name__ == "__main__":
    main()
