"""What each public data set looks like on disk, for the message when it is missing."""

EXPECTED = {
    'ADE20KDataset': """\
  {root}/
  ├── images/training/*.jpg
  ├── images/validation/*.jpg
  ├── annotations/training/*.png
  └── annotations/validation/*.png
Download it from http://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip""",
    'CocoDataset': """\
  {root}/
  ├── annotations/instances_train2017.json
  ├── annotations/instances_val2017.json
  ├── train2017/*.jpg
  └── val2017/*.jpg
Download the 2017 images and annotations from https://cocodataset.org/#download""",
    'ImageNet': """\
  {root}/
  ├── train/n01440764/*.JPEG   (a folder for each of the 1,000 classes)
  └── val/n01440764/*.JPEG
Download ILSVRC2012 from https://image-net.org/download.php""",
}
