"""Tests of ``elmtorch fit`` under automatic optimization."""


def test_test_command_scores_a_fit_with_gradient_clipping(run_cli):
    model_flags = "--model.network bpnn --model.epochs 3 --trainer.gradient_clip_val 1"
    fit_output = run_cli(f"fit --data.path patients.csv --data.target outcome {model_flags} --out run").stdout
    (auc_line,) = [line for line in fit_output.splitlines() if line.strip().startswith("AUC")]
    assert auc_line in run_cli("test --ckpt_path run").stdout
