defaults: [cifar10, _self_]
name: fashion_mnist
_target_: noisebatch.data.sources.downloads.fashion_mnist
