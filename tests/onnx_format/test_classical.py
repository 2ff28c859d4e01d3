"""Models that skl2onnx and onnxmltools write, against ONNX Runtime."""

import numpy as np
import pytest
from oracles import onnxruntime

import pjrtctx.onnx

pytestmark = [
    pytest.mark.classical,
    pytest.mark.usefixtures("executor"),
    pytest.mark.filterwarnings("ignore"),
]

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(700, 6)).astype("f")
HOLES = np.where(RANDOM.random(X.shape) < 0.1, np.float32("nan"), X)
SCORES = X[:, 0] + X[:, 1] * X[:, 2]
TARGETS = {
    "number": SCORES,
    "two": (SCORES > 0).astype(int),
    "three": np.digitize(SCORES, [-0.5, 0.5]),
    "names": np.array(["low", "middling", "high"])[np.digitize(SCORES, [-0.5, 0.5])],
}
# An estimator's module, its name and its arguments, and then what it learns.
ESTIMATORS = [
    ("ensemble", "RandomForestClassifier", {"n_estimators": 9}, "two three names"),
    ("ensemble", "RandomForestRegressor", {"n_estimators": 9}, "number"),
    ("ensemble", "GradientBoostingClassifier", {"n_estimators": 9}, "two names"),
    ("ensemble", "GradientBoostingRegressor", {"n_estimators": 9}, "number"),
    ("ensemble", "AdaBoostClassifier", {"n_estimators": 3}, "three"),
    ("ensemble", "IsolationForest", {"n_estimators": 3}, "number"),
    ("tree", "DecisionTreeClassifier", {}, "two names"),
    ("linear_model", "LogisticRegression", {}, "two names"),
    ("linear_model", "RidgeClassifier", {}, "two three"),
    ("linear_model", "Ridge", {}, "number"),
    ("svm", "SVC", {}, "two names"),
    ("svm", "SVC", {"probability": True}, "two three"),
    ("svm", "SVC", {"kernel": "poly"}, "three"),
    ("svm", "LinearSVC", {}, "two three"),
    ("svm", "SVR", {"kernel": "sigmoid"}, "number"),
    ("svm", "OneClassSVM", {}, "number"),
    ("naive_bayes", "GaussianNB", {}, "names"),
    ("neighbors", "KNeighborsClassifier", {}, "three"),
    ("neural_network", "MLPClassifier", {"max_iter": 5}, "names"),
    ("preprocessing", "StandardScaler", {}, "number"),
    ("preprocessing", "Normalizer", {}, "number"),
    ("preprocessing", "Binarizer", {}, "number"),
    ("preprocessing", "KBinsDiscretizer", {"encode": "onehot-dense"}, "number"),
]


def assert_agrees(model, *feeds):
    ours, theirs = (
        each.InferenceSession(model.SerializeToString()) for each in (pjrtctx.onnx, onnxruntime)
    )
    assert [x.type for x in ours.get_outputs()] == [x.type for x in theirs.get_outputs()]
    for feed in feeds:
        for actual, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert type(actual) is type(wanted)
            if isinstance(wanted, list):
                assert actual == [pytest.approx(row, abs=1e-4) for row in wanted]
            elif wanted.dtype.kind == "f":
                np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, strict=True)
            else:
                np.testing.assert_array_equal(actual, wanted, strict=True)


def converted(estimator, rows, **options):
    from skl2onnx import to_onnx

    return to_onnx(estimator, rows[:1], target_opset={"": 18, "ai.onnx.ml": 3}, **options)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("module", "name", "arguments", "target"),
    [(*each[:3], target) for each in ESTIMATORS for target in each[3].split()],
)
def test_scikit_learn(module, name, arguments, target):
    estimator = getattr(__import__(f"sklearn.{module}", fromlist=[name]), name)(**arguments)
    estimator.fit(X[:300], TARGETS[target][:300])
    assert_agrees(converted(estimator, X), {"X": X[300:]}, {"X": X[-1:]}, {"X": X[-7:]})


@pytest.mark.sampled(2)
@pytest.mark.parametrize("target", ["number", "two", "three"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_with_missing_values(library, target):
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    name = {"xgboost": "XGB", "lightgbm": "LGBM"}[library]
    name += "Regressor" if target == "number" else "Classifier"
    estimator = getattr(__import__(library), name)(n_estimators=9).fit(HOLES, TARGETS[target])
    types = [("X", FloatTensorType([None, 6]))]
    model = getattr(onnxmltools, f"convert_{library}")(estimator, initial_types=types)
    assert_agrees(model, {"X": HOLES}, {"X": HOLES[:3]})


def test_a_table_with_categories_and_missing_values():
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn import compose, impute, linear_model, pipeline, preprocessing

    colours = RANDOM.choice(["red", "grün", "blue"], (700, 1)).astype(object)
    columns = compose.make_column_transformer(
        (impute.SimpleImputer(), list(range(6))),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [6]),
        (preprocessing.OrdinalEncoder(), [6]),
    )
    whole = pipeline.make_pipeline(columns, linear_model.LogisticRegression())
    whole.fit(np.hstack([HOLES, colours]), TARGETS["names"])
    types = [("x", FloatTensorType([None, 6])), ("colour", StringTensorType([None, 1]))]
    model = to_onnx(whole, initial_types=types, target_opset={"": 18, "ai.onnx.ml": 3})
    assert_agrees(model, *({"x": HOLES[:n], "colour": colours[:n]} for n in (50, 1, 9)))


def test_text_and_dicts():
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
    from sklearn import feature_extraction, linear_model, pipeline

    texts = np.array(["the cat sat", "a dog ran off", "cat and dog", "the end"], object)
    words = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2), lowercase=False)
    whole = pipeline.make_pipeline(words, linear_model.LogisticRegression()).fit(
        texts, [0, 1, 1, 0]
    )
    model = to_onnx(whole, initial_types=[("x", StringTensorType([None, 1]))], target_opset=18)
    assert_agrees(model, {"x": texts[:, None]}, {"x": np.array([["dog, the cat!"]])})

    vectorizer = feature_extraction.DictVectorizer().fit([{"a": 1, "b": 2}, {"c": 3}])
    kind = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    assert_agrees(
        to_onnx(vectorizer, initial_types=[("x", kind)], target_opset=18),
        {"x": {"c": 2.5, "a": 1.0}},
    )
