"""The definitions as plain loops in float64, sharing no code with the package."""

import itertools
import math
from fractions import Fraction

import torch
import torch.nn.functional as F

LOSS_PARAMETERS = {"l1": None, "l2": None, "charbonnier": 0.1, "huber": 0.3, "l0": 0.7, "relative_l2": 0.05}
# Of a gradient in that dtype: for the half types one ulp, since the Triton interpreter truncates.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def spans(size, patch, stride):
    found = [range(0, min(patch, size))]
    while found[-1].stop < size:
        start = found[-1].start + stride
        found.append(range(start, min(start + patch, size)))
    return found


def boxes(shape, patch_size, stride=None):
    patch, step = (v if isinstance(v, tuple) else (v,) * len(shape[2:]) for v in (patch_size, stride or patch_size))
    return [spans(*axis) for axis in zip(shape[2:], patch, step, strict=True)]


def pointwise(x, y, loss, parameter):
    return {
        "l1": lambda: F.l1_loss(x, y, reduction="none"),
        "l2": lambda: F.mse_loss(x, y, reduction="none"),
        "charbonnier": lambda: torch.sqrt((x - y) ** 2 + parameter**2),
        "huber": lambda: F.huber_loss(x, y, reduction="none", delta=parameter),
        "l0": lambda: ((x - y).abs() + 1e-8) ** parameter,
        "relative_l2": lambda: (x - y) ** 2 / (x.detach() + parameter) ** 2,
    }[loss]()


def patch_means(x, y, patch_size, stride=None, loss="l1", loss_parameter=None, mask=None):
    """The losses and the validity of the patches."""
    weights = (torch.ones(()) if mask is None else mask.cpu()).double().expand(x.shape)
    values = pointwise(x, y, loss, loss_parameter) * weights

    def sums(tensor):
        tensor = tensor.sum(1)
        for axis, ranges in enumerate(boxes(x.shape, patch_size, stride), 1):
            tensor = torch.stack([tensor.narrow(axis, r.start, len(r)).sum(axis) for r in ranges], axis)
        return tensor

    totals = sums(weights)
    return sums(values) / totals.where(totals > 0, 1), totals > 0


def patch_loss(x, y, patch_size, **options):
    return patch_means(x, y, patch_size, **options)[0]


def by_hardness(scores, indices):
    return sorted(indices, key=lambda i: (0, 0, i) if math.isnan(scores[i]) else (1, -scores[i], i))


def choose(losses, scores, candidates, ratio, min_kept=1, loss_threshold=None):
    above = 0 if loss_threshold is None else sum(losses[i] > loss_threshold for i in candidates)
    k = max(math.ceil(Fraction(str(ratio)) * len(candidates)), min_kept, above)
    return by_hardness(scores, candidates)[:k]


def survivors(scores, candidates, patches, iou):
    def overlap(a, b):
        return math.prod(max(0, min(p.stop, q.stop) - max(p.start, q.start)) for p, q in zip(a, b, strict=True))

    alive = []
    for i in by_hardness(scores, candidates):
        a, others = patches[i % len(patches)], (patches[j % len(patches)] for j in alive)
        if all(overlap(a, b) / (overlap(a, a) + overlap(b, b) - overlap(a, b)) <= iou for b in others):
            alive.append(i)
    return alive


def mine(x, y, patch_size, ratio, *, min_kept=1, loss_threshold=None, nms_iou=None, per_image=False, **options):
    """The mean loss of the hardest patches, and their mask."""
    offset = options.pop("score_offset", torch.zeros(())).cpu()
    losses, valid = patch_means(x, y, patch_size, **options)
    values, scores = losses.flatten().tolist(), (losses - offset).flatten().tolist()
    patches = list(itertools.product(*boxes(x.shape, patch_size, options.get("stride"))))
    groups = [(image.flatten().nonzero()[:, 0] + n * len(patches)).tolist() for n, image in enumerate(valid)]
    if nms_iou is not None:
        groups = [survivors(scores, group, patches, nms_iou) for group in groups]
    if not per_image:
        groups = [list(itertools.chain(*groups))]
    chosen = [i for group in groups for i in choose(values, scores, group, ratio, min_kept, loss_threshold)]
    kept = torch.zeros(losses.numel(), dtype=torch.bool)
    kept[chosen] = True
    return losses.flatten()[chosen].sum() / max(len(chosen), 1), kept.view_as(losses)


def patch_ohem_loss(x, y, patch_size, ratio, **options):
    return mine(x, y, patch_size, ratio, **options)[0]


def mine_values(losses, ratio, *, mask=None, per_image=False, score_offset=None, **rule):
    """The mean of the hardest values, and their mask."""
    scores = losses if score_offset is None else losses - score_offset.cpu()
    is_valid = torch.ones(losses.shape, dtype=torch.bool) if mask is None else mask.cpu().expand(losses.shape)
    indices = torch.arange(losses.numel()).view(losses.shape)
    groups = zip(indices, is_valid, strict=True) if per_image else [(indices, is_valid)]
    values, scores = losses.flatten().tolist(), scores.flatten().tolist()
    chosen = [i for group, valid in groups for i in choose(values, scores, group[valid].tolist(), ratio, **rule)]
    return losses.flatten()[chosen].sum() / max(len(chosen), 1), torch.isin(indices, torch.tensor(chosen).long())


def ohem_loss(losses, ratio, **options):
    return mine_values(losses, ratio, **options)[0]


def ohem_cross_entropy(logits, labels, ratio=0.2, weight=None, ignore_index=-100, label_smoothing=0.0, **rule):
    labels, weight = labels.cpu().long(), None if weight is None else weight.cpu().double()
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    losses = F.cross_entropy(logits, labels, weight, reduction="none", **options)
    return ohem_loss(losses, ratio, mask=labels != ignore_index, **rule)


def assert_near(ours, expected):
    """Within the tolerance of our dtype, as a fraction of the largest expected value."""
    tolerance = TOLERANCES[ours.dtype]
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    subnormal_step = torch.finfo(ours.dtype).smallest_normal * torch.finfo(ours.dtype).eps
    torch.testing.assert_close(ours.cpu().double(), expected, rtol=0, atol=tolerance * scale + subnormal_step)


def assert_matches(function, oracle, tensors, *arguments, **options):
    """Compares the result, and the gradient of each floating-point tensor, with the oracle's."""
    ours = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    exact = [t.detach().cpu().double().requires_grad_() if t.is_floating_point() else t for t in tensors]
    result, expected = function(*ours, *arguments, **options), oracle(*exact, *arguments, **options)
    assert_near(result, expected)
    grad = torch.rand(result.shape) + 0.5
    gradients = torch.autograd.grad(result, [t for t in ours if t.requires_grad], grad.to(result))
    exact_gradients = torch.autograd.grad(expected, [t for t in exact if t.requires_grad], grad.double())
    for gradient, exact_gradient in zip(gradients, exact_gradients, strict=True):
        assert_near(gradient, exact_gradient)
    return gradients
