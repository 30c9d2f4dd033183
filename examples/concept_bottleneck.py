"""A classifier that can say why: selected concepts, then logistic regression.

python examples/concept_bottleneck.py PHOTOS [--concepts FILE] [--model M]
"""

import click
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conceptfilter import Similarities, SpectralConceptSelector, list_images, load_dictionary
from conceptfilter.clip import Clip


@click.command()
@click.argument("photos")
@click.option("--concepts", default="imagenet21k")
@click.option("--model", default="ViT-B-32:openai")
def main(photos: str, concepts: str, model: str) -> None:
    images = list_images(photos)
    images = images.take(images.labelled_rows)
    similarities = Similarities.compute(Clip(model), images, load_dictionary(concepts))
    label_of = dict(zip(map(str, images.paths), images.labels, strict=True))
    X = np.asarray(similarities.matrix)
    y = [label_of[path] for path in similarities.about.rows.paths]

    selector = SpectralConceptSelector(concepts=similarities.about.concepts)
    pipeline = make_pipeline(selector, StandardScaler(), LogisticRegression(max_iter=1000))
    click.echo(f"Cross-validated accuracy: {cross_val_score(pipeline, X, y, cv=3).mean():.0%}")

    classifier = pipeline.fit(X, y)[-1]
    names = selector.get_feature_names_out()
    weights = classifier.coef_ if len(classifier.classes_) > 2 else np.vstack([-classifier.coef_, classifier.coef_])
    for label, row in zip(classifier.classes_, weights, strict=True):
        click.echo(f"{label}: {'; '.join(names[np.argsort(-row)[:3]])}")


if __name__ == "__main__":
    main()
