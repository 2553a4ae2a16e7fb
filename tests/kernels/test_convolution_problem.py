import random
import re

import pytest

from ortlite.framework.status import Error, StatusCode
from ortlite.kernels.convolution_problem import ConvolutionProblem

FORWARD = "ConvolutionForward_NCHW_KCYX_NCHW"
DATA = "ConvolutionBackwardData_NCHW_KCYX_NCHW"
WEIGHTS = "ConvolutionBackwardWeights_NCHW_NCHW_KCYX"
IDENTIFIERS = [
    f"{FORWARD}_filter:3x1_stride:2x2_padStart:1x0_padEnd:1x0_groups:1",
    "ConvolutionBackwardData_NHWC_KYXC_NHWC_spatial:14x28_filter:3x3",
    f"{WEIGHTS}_spatialDims:1_indices:X.Y.C.K.HW.N_filter:3x5",
    "ConvolutionForward_CNDHW_CZYXK_NDHWC_spatial:-1x4x-1_dilation:1x2x3_groups:4",
    "ConvolutionForward_NWC_CKX_CNW",
]
parse = ConvolutionProblem.from_identifier


def test_sizes_are_read_slowest_first():
    problem = parse(IDENTIFIERS[0])
    assert (problem.filter, problem.stride, problem.dilation) == ((3, 1), (2, 2), (1, 1))
    assert (problem.pad_start, problem.pad_end, problem.spatial) == ((1, 0), (1, 0), (-1, -1))
    assert problem.result_shape((2, 3, 9, 8), (5, 3, 3, 1)) == (2, 5, 5, 4)


@pytest.mark.parametrize("identifier", IDENTIFIERS)
def test_the_identifier_parses_back(identifier):
    problem = parse(identifier)
    assert parse(problem.identifier) == problem
    assert len({problem, parse(problem.identifier)}) == 1


def test_positions():
    problem = parse(IDENTIFIERS[3])
    a, b, d = problem.a, problem.b, problem.d
    assert (a.batch, a.channel, a.spatial, a.filter) == (1, 0, (2, 3, 4), ())
    assert (b.batch, b.channel, b.output_channel, b.filter) == (None, 0, 4, (1, 2, 3))
    assert (d.batch, d.channel, d.spatial) == (0, 4, (1, 2, 3))


def test_loop_counts_are_those_of_the_forward_direction():
    counts = parse(IDENTIFIERS[1] + "_groups:2").loop_counts((5, 12, 26, 8), (8, 3, 3, 2))
    assert (counts.batch, counts.input_channels, counts.output_channels) == (5, 4, 8)
    assert [(axis.input, axis.filter, axis.output) for axis in counts.axes] == [
        (14, 3, 12),
        (28, 3, 26),
    ]


def test_backward_data_takes_the_smallest_input_that_fits():
    problem = parse(f"{DATA}_stride:2x3_padStart:1x0")
    assert problem.result_shape((1, 4, 5, 2), (4, 2, 3, 2)) == (1, 2, 10, 5)


def test_backward_weights_finds_a_filter_that_is_the_only_one():
    assert parse(WEIGHTS).result_shape((1, 2, 9, 9), (1, 4, 7, 5)) == (4, 2, 3, 5)
    problem = parse(f"{WEIGHTS}_stride:2x2_dilation:2x2")
    assert problem.result_shape((1, 2, 9, 10), (1, 4, 3, 4)) == (4, 2, 3, 2)


def test_description():
    text = parse(IDENTIFIERS[1]).description()
    for line in "A: output's gradient, NHWC", "B: weight, KYXC", "D: input's gradient", "14x28":
        assert line in text


@pytest.mark.parametrize(
    ("identifier", "fault"),
    [
        ("", "needs an operation"),
        (None, "needs an operation"),
        ("ConvolutionForward_NCHW_KCYX", "formats of A, B and D"),
        ("ConvolutionSideways_NCHW_KCYX_NCHW", "'ConvolutionSideways'"),
        ("ConvolutionForward_NHCW_KCYX_NCHW", "'NHCW' is no format for A"),
        ("ConvolutionForward_NCHW_NCHW_NCHW", "'NCHW' is no format for B"),
        ("ConvolutionForward_NCHW_KCZYX_NCHW", "B is KCZYX"),
        (f"{FORWARD}_colour:3", "unknown key 'colour'"),
        (f"{FORWARD}_", "unknown key ''"),
        (f"{FORWARD}_filter", "'filter' has no value"),
        (f"{FORWARD}_filter:3x", "'filter:3x' is malformed"),
        (f"{FORWARD}_filter:3x3x3", "filter:3x3x3 has 3 sizes"),
        (f"{FORWARD}_filter:3x0", "filter:3x0 has a size below 1"),
        (f"{FORWARD}_filter:3x3_filter:3x3", "'filter:3x3' repeats"),
        (f"{FORWARD}_stride:-1x1", "stride:-1x1"),
        (f"{FORWARD}_padEnd:0x-2", "padEnd:0x-2"),
        (f"{FORWARD}_groups:0", "groups is 0"),
        (f"{FORWARD}_groups:2x2", "'groups:2x2' is malformed"),
        (f"{FORWARD}_groups:{'9' * 5000}", "is malformed"),
        (f"{FORWARD}_spatialDims:3", "spatialDims is 3"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_malformed_identifier_names_its_fault(identifier, fault):
    with pytest.raises(Error, match=re.escape(fault)) as raised:
        parse(identifier)
    assert raised.value.status.code is StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("identifier", "a", "b", "fault"),
    [
        (FORWARD, (1, 2, 5), (4, 2, 3, 3), "A, the input, has shape (1, 2, 5)"),
        (FORWARD, (1, 3, 5, 5), (4, 2, 3, 3), "3 channels (C)"),
        (FORWARD, (1, 2, 5, 2), (4, 2, 3, 3), "covers 3 along W"),
        (FORWARD, (1, 2, 5, 5), (4, 2, 0, 3), "weight's Y is 0"),
        (f"{FORWARD}_groups:2", (1, 4, 5, 5), (3, 2, 3, 3), "3 output channels (K)"),
        (f"{FORWARD}_filter:3x1", (1, 2, 5, 5), (4, 2, 3, 3), "weight's X is 3"),
        (f"{FORWARD}_spatial:6x5", (1, 2, 5, 5), (4, 2, 3, 3), "input's H is 5"),
        (DATA, (1, 5, 3, 3), (4, 2, 3, 3), "weight's K is 4"),
        (f"{DATA}_spatial:5x9", (1, 4, 3, 3), (4, 2, 3, 3), "output's W is 3"),
        (WEIGHTS, (1, 2, 5, 5), (2, 4, 3, 3), "batch N is 1"),
        (WEIGHTS, (1, 2, 5, 5), (1, 4, 6, 3), "no filter size Y"),
        (f"{WEIGHTS}_stride:1x2", (1, 2, 5, 9), (1, 4, 3, 3), "X from 4 to 5 fits"),
        (f"{WEIGHTS}_groups:2", (1, 3, 5, 5), (1, 4, 3, 3), "3 input channels (C)"),
    ],
)
def test_operands_that_disagree_name_the_dimension(identifier, a, b, fault):
    with pytest.raises(Error, match=re.escape(fault)):
        parse(identifier).loop_counts(a, b)


def test_mutated_identifiers_are_refused_or_parse_back():
    generator = random.Random(0)
    accepted = 0
    for _ in range(5000):
        text = generator.choice(IDENTIFIERS)
        at = generator.randrange(len(text))
        piece = generator.choice([*"0129x_:-. \n\0NKé²", "", "-1", text[at - 9 : at]])
        try:
            problem = parse(text[:at] + piece + text[at + generator.randrange(3) :])
        except Error:
            continue
        assert parse(problem.identifier) == problem
        accepted += 1
    assert 100 < accepted < 2500
