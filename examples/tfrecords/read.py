"""Reads ImageNet-style TFRecord shards with plain `tf.data`, from a mount or any other folder.

TensorFlow checks each record's CRC. Each epoch prints one line of JSON.
"""

import argparse
import json
import time

import tensorflow as tf

FEATURES = {
    "image/encoded": tf.io.FixedLenFeature([], tf.string),
    "image/class/label": tf.io.FixedLenFeature([], tf.int64),
}


def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    example = tf.io.parse_single_example(record, FEATURES)
    image = tf.io.decode_jpeg(example["image/encoded"], channels=3)
    return tf.image.resize(image, (224, 224)), example["image/class/label"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", help="the shards, such as '/data/train-*'")
    parser.add_argument("--epochs", type=int, default=2, help="passes over them (%(default)s)")
    options = parser.parse_args()

    batches = (
        tf.data.Dataset.list_files(options.pattern)
        .interleave(tf.data.TFRecordDataset, cycle_length=8, num_parallel_calls=tf.data.AUTOTUNE)
        .shuffle(1024)
        .map(decode, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(64)
        .prefetch(tf.data.AUTOTUNE)
    )
    for number in range(1, options.epochs + 1):
        started = time.monotonic()
        labels = tf.concat([labels for _, labels in batches], axis=0)
        counted = {"records": len(labels), "sumOfLabels": int(tf.reduce_sum(labels))}
        print(json.dumps({"epoch": number, "seconds": round(time.monotonic() - started, 2), **counted}), flush=True)


if __name__ == "__main__":
    main()
