layout: coco
