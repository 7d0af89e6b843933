"""The folding of repeated layers."""

import pytest

from dtx.report import names


@pytest.mark.parametrize(
    ("group", "label"),
    [
        (
            [f"layer_._{at}/lin2/kernel" for at in (0, 1, 2, 4, 10)],
            "layer_._{0..2,4,10}/lin2/kernel",
        ),
        (["dense/bias", "dense_2/bias"], "dense{,_2}/bias"),
        (["conv2_block1/w", "conv3_block2/w"], "conv{2,3}_block{1,2}/w"),
    ],
)
def test_repeated_names_fold(group, label):
    assert names.fold_names([*group, "other"]) == [label, "other"]
