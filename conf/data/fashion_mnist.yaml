defaults: [cifar10, _self_]
name: fashion_mnist
_target_: noisebatch.data.downloads.fashion_mnist
