"""The table of subcommands.

A command's module is imported only when it runs, because importing Lightning takes seconds and most commands
do not need it.
"""

from collections import namedtuple

# entry_point is MODULE:FUNCTION within this package, and summary is one sentence for the help.
# typing.NamedTuple would add its own imports to the startup time.
Command = namedtuple("Command", ["entry_point", "summary"])

COMMANDS = {
    "inspect": Command(
        "inspect:run_inspect", "Show each column's role and type, the patient IDs, and any open questions."
    ),
    "cross-validate": Command(
        "study:run_cross_validate", "Score one model on repeated folds, and write a report."
    ),
    "compare": Command("study:run_compare", "Score several models on the same folds, and write a report."),
    "fit": Command("fit:run_fit", "Train one model, and write its model file."),
    "validate": Command("evaluate:run_validate", "Score a fitted model on its validation rows."),
    "test": Command("evaluate:run_test", "Score a fitted model on its held-out fold, or on new data."),
    "recalibrate": Command(
        "recalibrate:run_recalibrate", "Refit a model's calibration on a local cohort, as a new model."
    ),
    "predict": Command("predict:run_predict", "Write predictions for new rows or images."),
    "export": Command(
        "export:run_export", "Write a model as torch.export and ONNX files, or as a calculator."
    ),
    "explain": Command(
        "explain:run_explain", "Show each column's contribution to a prediction, or draw heat maps of images."
    ),
}
