import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dual_teacher
import mean_teacher
from tools import export, predict

from .helpers import create_classification_directory, create_random_image, raises_usage_error, save_image, train_script


def test_onnx_takes_any_size_and_batch_and_equals_predict():
    onnxruntime = pytest.importorskip("onnxruntime")
    run = train_script(dual_teacher, "shapes-seg", "--out run --supervised --size 48 --steps-per-epoch 30")
    export.main(["run", "--out", "model.onnx"])
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == run.data.classes.names
    assert str(Path(common.__file__).parent).encode() not in Path("model.onnx").read_bytes()

    for size in (47, 41), (77, 91):  # the second is downscaled
        image = np.asarray(Image.fromarray(run.data.val[0].image).resize(size))
        save_image(image, Path("a.png"))
        predict.main(["run", "a.png", "--out", "out", "--overwrite", "--confidence"])
        (logits,) = session.run(None, {"images": np.stack([image.transpose(2, 0, 1)] * 3).astype(np.float32) / 255})
        with Image.open("out/a.confidence.png") as confidence_map:
            expected = np.asarray(confidence_map) / 255
        assert np.ptp(expected) > 0.05
        np.testing.assert_allclose(torch.tensor(logits).softmax(1).amax(1), [expected] * 3, atol=0.005)


def test_pt2_is_fp32_and_has_the_normalization_and_the_class_names(tmp_path):
    train_script(mean_teacher, create_classification_directory(tmp_path / "d"), "--out run --precision bf16")
    export.main(["run", "--out", "model.pt2"])
    metadata = {"classes": ""}
    exported = torch.export.load("model.pt2", extra_files=metadata).module()
    assert json.loads(metadata["classes"]) == ["cat", "dog"]

    images = common.to_float_images(torch.tensor(create_random_image(0, 32, 32))[None])
    torch.testing.assert_close(exported(images), predict.load_run("run", "cpu", precision="fp32").model(images))
    assert exported(torch.rand(3, 3, 50, 91)).shape == (3, 2)
    with raises_usage_error("add --overwrite"):
        export.main(["run", "--out", "model.pt2"])


def test_a_file_that_disagrees_with_predict_is_not_written(dataset_directory, monkeypatch):
    def save_inverted(program, metadata, path):
        path.touch()
        return lambda images: -program(images)

    train_script(dual_teacher, dataset_directory, "--out run")
    monkeypatch.setattr(export, "export_program", export.StandaloneModel)
    monkeypatch.setattr(export, "save_pt2", save_inverted)
    with raises_usage_error("agrees with tools.predict on only 0.00%"):
        export.main(["run", "--out", "out/model.pt2"])
    assert not any(Path("out").iterdir())
