layout: flowers
