layout: folder
