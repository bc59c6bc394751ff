"""Run a scikit-learn grid search on the cluster, through joblib."""

import joblib
from distributed import Client
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

images, digits = load_digits(return_X_y=True)
search = GridSearchCV(SVC(), {"C": [0.1, 10], "gamma": [0.001, 0.01]}, cv=3, n_jobs=-1)

with Client(), joblib.parallel_config(backend="dask"):
    search.fit(images, digits)

print(f"best: {search.best_params_}, accuracy {search.best_score_:.2f}")
