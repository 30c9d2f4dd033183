"""Both solvers against the equations, along each of the randomized solver's code paths."""

import numpy as np
import pytest
import torch
from helpers import compute_reference_selection, create_clip_like_embeddings, create_cosines, normalise_rows
from scipy.special import softmax
from torch.overrides import TorchFunctionMode

from conceptfilter import CosineSimilarities, InputError, SpectralConceptSelector
from conceptfilter.spectral import arrays, randomized, sketch, solve
from conceptfilter.spectral import softmax as softmax_module
from conceptfilter.spectral.convergence import ConvergenceStatus

SOLVERS = ["full", "randomized"]


def assert_matches(selector, expected):
    values, scores, kept = expected
    assert abs(selector.n_components_ - len(values)) <= 1
    assert len(set(selector.selected_) ^ set(kept)) <= 0.002 * len(kept)
    np.testing.assert_allclose(selector.explained_variance_[:5], values[:5], rtol=1e-3)
    np.testing.assert_allclose(selector.scores_, scores, atol=5e-3 * scores.max())


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", range(12))
def test_random_problems_match_the_equations(solver, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(20, 700), rng.integers(40, 1500)
    similarities = create_cosines(*shape, n_classes=rng.integers(3, 40), noise=rng.uniform(0.3, 3), seed=seed)
    thresholds = rng.choice([0.5, 0.9, 0.95, 0.99]), rng.choice([0.8, 0.99, 0.999])
    selector = SpectralConceptSelector(*thresholds, solver).fit(similarities)
    assert selector.solver_ == solver
    assert_matches(selector, compute_reference_selection(100 * similarities.astype(float), *thresholds))


@pytest.mark.parametrize("shape", [(200, 300), (300, 200)])
def test_full_is_exact(shape):
    logits = 100 * create_cosines(*shape).astype(float)
    selector = SpectralConceptSelector(solver="full").fit(logits)
    _, scores, kept = compute_reference_selection(logits)
    np.testing.assert_allclose(selector.scores_, scores, rtol=1e-6, atol=1e-18)
    np.testing.assert_array_equal(selector.selected_, kept)
    covariance, vectors = np.cov(softmax(logits, axis=1).T), selector.components_.T
    np.testing.assert_allclose(covariance @ vectors, vectors * selector.explained_variance_, atol=1e-12)


@pytest.mark.parametrize("shape", [(700, 4000), (2500, 1500)], ids=["wide", "tall"])
@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("streamed", [False, True])
def test_iteration_on_diffuse_matrix_matches_the_equations(monkeypatch, shape, form, streamed):
    monkeypatch.setattr(sketch, "_MAX_DIRECT_SIZE", 200)
    monkeypatch.setattr(sketch, "_COARSE_WIDTH", 200)
    iterate, sizes = sketch._iterate, []
    monkeypatch.setattr(sketch, "_iterate", lambda gram, *rest: sizes.append(len(gram)) or iterate(gram, *rest))
    if streamed:
        monkeypatch.setattr(softmax_module, "_RESIDENT_BLOCKS", 0)
        monkeypatch.setattr(arrays, "_CPU_BLOCK_BYTES", 2**21)
    images, texts = create_clip_like_embeddings(*shape, n_classes=250, noise=1.2)
    selector = SpectralConceptSelector(0.6, solver="randomized").fit(CosineSimilarities(form(images), form(texts)))
    assert (sizes[0] == shape[0]) == (shape[0] < shape[1])
    assert_matches(selector, compute_reference_selection(100 * images.astype(float) @ texts.T, 0.6))


@pytest.mark.parametrize("solver", ["auto", "randomized"])
@pytest.mark.parametrize(("shape", "beta_e"), [((400, 900), 0.95), ((1500, 700), 0.3), ((150, 3000), 0.999)])
def test_flat_spectrum_is_not_truncated(solver, shape, beta_e):
    logits = 5 + 0.5 * np.random.default_rng(0).standard_normal(shape)
    assert_matches(
        SpectralConceptSelector(beta_e, solver=solver).fit(logits), compute_reference_selection(logits, beta_e)
    )


@pytest.mark.parametrize("seed", range(15, 25))
@pytest.mark.parametrize("beta_c", [0.999, 0.9999])
def test_small_scores_beside_one_outlier(seed, beta_c):
    logits = np.random.default_rng(seed).standard_normal((300, 900))
    logits[0, 0] = 30
    assert_matches(SpectralConceptSelector(0.5, beta_c).fit(logits), compute_reference_selection(logits, 0.5, beta_c))


def test_tied_eigenvalues_go_to_the_exact_solver():
    logits = 20 * np.eye(600) + 1e-3 * np.random.default_rng(0).standard_normal((600, 600))
    assert SpectralConceptSelector(0.5).fit(logits).solver_ == "full"


def test_near_tie_at_the_cut_takes_more_passes(monkeypatch):
    logits = 100 * create_cosines(500, 3000, n_classes=30, noise=1).astype(float)
    _, scores, kept = compute_reference_selection(logits)
    project, passes = randomized.compute_ritz_pairs, []
    monkeypatch.setattr(randomized, "compute_ritz_pairs", lambda *arguments: passes.append(1) or project(*arguments))
    beta_c = scores[kept[:40]].sum() / scores.sum() + 1e-6
    selector = SpectralConceptSelector(beta_c=beta_c).fit(logits)
    assert len(passes) > 1
    assert set(selector.selected_) == set(kept[:41])


def test_residual_measures_the_angle_to_the_exact_subspace(monkeypatch):
    monkeypatch.setattr(randomized, "check_convergence", lambda *_: ConvergenceStatus.CONVERGED)
    similarities = create_cosines(800, 3000, n_classes=30, noise=1)
    exact, approximate = (SpectralConceptSelector(0.8, solver=solver).fit(similarities) for solver in SOLVERS)
    cosines_squared = (
        np.sum((exact.components_ @ normalise_rows(approximate.components_.astype(float)).T) ** 2) / exact.n_components_
    )
    assert exact.residual_ == 0
    assert 0.05 * approximate.residual_ < np.sqrt(1 - cosines_squared) < 2 * approximate.residual_


@pytest.mark.parametrize("solver", SOLVERS)
def test_thresholds_of_one_keep_everything(solver):
    similarities = create_cosines(40, 60, noise=2)
    selector = SpectralConceptSelector(1, 1, solver).fit(similarities)
    assert selector.n_components_ == 39
    np.testing.assert_allclose(selector.scores_, softmax(100.0 * similarities, axis=1).var(axis=0, ddof=1), rtol=1e-2)


@pytest.mark.parametrize("solver", SOLVERS)
def test_rank_one_and_nearly_constant_rows(solver):
    rng = np.random.default_rng(0)
    logits = np.repeat(3 * rng.standard_normal(500) + 0.01 * rng.standard_normal((2, 500)), 30, axis=0)
    assert_matches(SpectralConceptSelector(solver=solver).fit(logits), compute_reference_selection(logits))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("seed", range(3))
def test_invariances(solver, seed):
    rng, logits = np.random.default_rng(seed), 100 * create_cosines(seed=seed).astype(float)
    select = lambda values: SpectralConceptSelector(solver=solver).fit(values).selected_  # noqa: E731
    kept, columns = set(select(logits)), rng.permutation(logits.shape[1])
    assert set(select(rng.permutation(logits))) == kept
    assert set(columns[select(logits[:, columns])]) == kept
    assert set(select(logits + rng.normal(0, 1e6, (len(logits), 1)))) == kept


def test_random_state_makes_fit_reproducible():
    similarities = create_cosines(noise=1)
    first, again, other = (SpectralConceptSelector(random_state=seed).fit(similarities).scores_ for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_similarity_matrix_is_not_materialised(monkeypatch):
    monkeypatch.setattr(softmax_module, "_RESIDENT_BLOCKS", 0)
    monkeypatch.setattr(arrays, "_CPU_BLOCK_BYTES", 2**22)
    reads, getitem = [], CosineSimilarities.__getitem__
    monkeypatch.setattr(CosineSimilarities, "__getitem__", lambda *a: reads.append(len(rows := getitem(*a))) or rows)
    SpectralConceptSelector().fit(CosineSimilarities(*create_clip_like_embeddings(3000, 4000)))
    assert max(reads) <= 256


@pytest.mark.parametrize("shape", [(700, 4000), (2500, 1500)], ids=["wide", "tall"])
@pytest.mark.parametrize("max_gram_size", [600, 10_000], ids=["sketched", "unsketched"])
def test_gpu_initial_basis_matches_the_equations(monkeypatch, shape, max_gram_size):
    monkeypatch.setattr(sketch, "is_cuda", lambda _: True)
    monkeypatch.setattr(sketch, "_MAX_GRAM_SIZE", max_gram_size)
    monkeypatch.delattr(sketch, "_solve_directly")
    images, texts = create_clip_like_embeddings(*shape, n_classes=250, noise=1.2)
    selector = SpectralConceptSelector(0.6, solver="randomized").fit(CosineSimilarities(torch.tensor(images), texts))
    assert_matches(selector, compute_reference_selection(100 * images.astype(float) @ texts.T, 0.6))


class TransferCounter(TorchFunctionMode):
    """Counts the calls that would copy between a GPU and the host, or wait for it."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        reads = func.__name__ in {"__array__", "numpy", "item", "tolist", "__float__", "__int__", "__bool__"}
        arguments = [part for value in args for part in (value if isinstance(value, tuple) else [value])]
        self.count += reads or any(isinstance(value, np.ndarray) for value in arguments)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(400, 3000), (3000, 400)], ids=["wide", "tall"])
def test_host_transfer_count_does_not_grow_with_block_count(monkeypatch, solver, shape):
    monkeypatch.setattr(softmax_module, "_RESIDENT_BLOCKS", 0)
    images, texts = create_clip_like_embeddings(*shape)
    counts = []
    for block_bytes in (2**22, 2**16):
        monkeypatch.setattr(arrays, "_CPU_BLOCK_BYTES", block_bytes)
        with TransferCounter() as counter:
            source = CosineSimilarities(torch.tensor(images), texts)
            SpectralConceptSelector(solver=solver).fit(source, rows=np.arange(1, len(images)))
        counts.append(counter.count)
    assert 0 < counts[0] == counts[1]


def test_fit_ignores_torch_autocast():
    similarities = torch.tensor(create_cosines())
    with torch.autocast("cpu"):
        scores = SpectralConceptSelector().fit(similarities).scores_
    np.testing.assert_array_equal(scores, SpectralConceptSelector().fit(similarities).scores_)


def test_auto_accepts_a_tie_where_the_dense_eigenproblem_is_large(monkeypatch):
    monkeypatch.setattr(solve, "_MAX_EARLY_FALLBACK_SIZE", 500)
    logits = 20 * np.eye(600) + 1e-3 * np.random.default_rng(0).standard_normal((600, 600))
    selector = SpectralConceptSelector(0.5).fit(logits)
    assert (selector.solver_, selector.n_components_) == ("randomized", 300)


def test_full_refuses_what_cannot_fit_before_any_work():
    similarities = CosineSimilarities(*(np.ones((900_000, 2), np.float32),) * 2)
    with pytest.raises(InputError, match=r"GiB of memory.*'randomized'"):
        SpectralConceptSelector(solver="full").fit(similarities)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("solver", SOLVERS)
def test_on_a_gpu(solver):
    similarities = create_cosines()
    selector = SpectralConceptSelector(solver=solver).fit(torch.tensor(similarities, device="cuda"))
    assert_matches(selector, compute_reference_selection(100 * similarities.astype(float)))


@pytest.mark.parametrize(("name", "components", "kept"), [("cub50.l14", 78, 105), ("cars.b16", 246, 539)])
def test_real_embeddings(shared_data, name, components, kept):
    images, texts = (np.load(shared_data / f"embeddings/{part}.npy") for part in (name, f"tags.{name[-3:]}"))
    source = CosineSimilarities(images, texts)
    selector = SpectralConceptSelector(solver="randomized").fit(source)
    assert (selector.n_components_, len(selector.selected_)) == (components, kept)
    # The dense solves take minutes on all the cars; benchmarks/selection.py does that.
    expected = compute_reference_selection(
        100 * normalise_rows(images[:1500].astype(float)) @ normalise_rows(texts.astype(float)).T
    )
    for solver in SOLVERS:
        assert_matches(SpectralConceptSelector(solver=solver).fit(source, rows=np.arange(1500)), expected)
