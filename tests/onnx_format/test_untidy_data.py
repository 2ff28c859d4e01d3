"""Pipelines that are trained on untidy data, against their own library's predictions."""

import numpy as np
import pytest

from pjrtctx.onnx import InferenceSession

pytestmark = [
    pytest.mark.classical,
    pytest.mark.usefixtures("executor"),
    pytest.mark.filterwarnings("ignore"),
]

TEXT = "the cat dog ran off and très café élan naïve über straße a i x1 42 Cat CAFÉ Über"
WORDS = TEXT.split()


def assert_predicts_alike(estimator, model, rows, fed=None):
    session = InferenceSession(model.SerializeToString())
    for part in (slice(None), slice(1), slice(3, 10)):
        labels, chances = session.run(None, {"x": (rows if fed is None else fed)[part]})
        chances = [list(row.values()) for row in chances] if type(chances) is list else chances
        wanted = estimator.predict_proba(rows[part])
        np.testing.assert_allclose(np.array(chances)[:, : wanted.shape[1]], wanted, atol=2e-5)
        is_clear = (wanted > wanted.max(1, keepdims=True) - 1e-4).sum(1) == 1
        np.testing.assert_array_equal(labels[is_clear], estimator.predict(rows[part])[is_clear])


def table(random, classes, missing):
    rows = random.normal(size=(max(300, 6 * classes), 5)).astype("f")
    targets = np.argsort(np.argsort(rows[:, 0] + rows[:, 1] ** 2)) * classes // len(rows)
    rows[:, 3], rows[:, 4] = 7, np.rint(rows[:, 4])
    return np.where(random.random(rows.shape) < missing, np.float32("nan"), rows), targets


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(12))
def test_text(seed):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn import linear_model, naive_bayes, pipeline
    from sklearn.feature_extraction import text

    random = np.random.default_rng(seed)
    texts = [" ".join(random.choice(WORDS, random.integers(6))) for _ in range(60)]
    texts = np.array(["", *texts, "a", "  "], object)
    kind = random.choice([text.TfidfVectorizer, text.CountVectorizer])
    # The converter keeps a pattern as it is, and this one means the same to Python and to RE2.
    settings = {"token_pattern": "[^ ][^ ]+", "ngram_range": (1, 1 + seed % 2)}
    words = kind(lowercase=bool(seed % 3), binary=seed % 5 == 0, **settings)
    last = random.choice([linear_model.LogisticRegression, naive_bayes.MultinomialNB])()
    whole = pipeline.make_pipeline(words, last).fit(texts, np.arange(63) % (2 + seed % 4))
    model = to_onnx(whole, initial_types=[("x", StringTensorType([None, 1]))], target_opset=18)
    assert_predicts_alike(whole, model, texts, texts[:, None])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("classes", [1, 2, 3, 200])
@pytest.mark.parametrize(
    "name", ["RandomForestClassifier", "ExtraTreesClassifier", "SGDClassifier"]
)
def test_scikit_learn(name, classes):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType
    from sklearn import ensemble, impute, linear_model, pipeline

    if name == "SGDClassifier":
        last, classes = linear_model.SGDClassifier("log_loss", alpha=1), max(classes, 2)
    else:
        last = getattr(ensemble, name)(5, max_depth=6)
    rows, targets = table(np.random.default_rng(classes), classes, missing=0.1)
    steps = impute.SimpleImputer(strategy="constant"), last.set_params(random_state=0)
    whole = pipeline.make_pipeline(*steps).fit(rows, targets)
    types, opsets = [("x", FloatTensorType([None, 5]))], {"": 18, "ai.onnx.ml": 3}
    assert_predicts_alike(whole, to_onnx(whole, initial_types=types, target_opset=opsets), rows)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("classes", "start"), [(2, None), (2, 0.02), (3, None), (120, None)])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees(library, classes, start):
    """From a low start, no leaf is negative."""
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    rows, targets = table(np.random.default_rng(classes), classes, missing=0.15)
    settings = {"n_estimators": 1 if start else 2, "max_depth": 1 if start else 2, "n_jobs": 1}
    if library == "xgboost":
        estimator = __import__(library).XGBClassifier(base_score=start, **settings)
    else:
        estimator = __import__(library).LGBMClassifier(boost_from_average=not start, **settings)
    convert, types = getattr(onnxmltools, f"convert_{library}"), [("x", FloatTensorType([None, 5]))]
    assert_predicts_alike(
        estimator, convert(estimator.fit(rows, targets), initial_types=types), rows
    )
