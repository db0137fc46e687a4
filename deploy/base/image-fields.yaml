# Lets `images:` in any overlay also set the image of the pods that the controller creates.
images:
  - kind: Deployment
    path: spec/template/metadata/annotations/mesh-image
