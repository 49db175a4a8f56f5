# Parameters and FLOPs (multiply-accumulates) are counted by `rdnet-mm profile`, for the standard
# implementation. The results are the papers' figures. None has been reproduced with this code.
Collections:
- Name: RDNet
  Paper: {Title: 'DenseNets Reloaded: Paradigm Shift Beyond ResNets and ViTs', URL: 'https://arxiv.org/abs/2403.19588'}
- Name: LCFNet
  Paper: {Title: Learning Less-correlated Features in Network Aggregation}
Models:
- Name: upernet_rdnet_t_ade20k
  In Collection: RDNet
  Config: upernet_rdnet_t_ade20k.py
  Metadata: {Parameters: 58274180, FLOPs: 960028462080}
  Weights: hf://naver-ai/rdnet_upernet_ade20k_160k/rdnet_tiny/iter_160000.pth
  Results:
  - Task: Semantic Segmentation
    Dataset: ADE20K
    Metrics: {mIoU: 47.6, mIoU(ms+flip): 48.6}
- Name: upernet_rdnet_s_ade20k
  In Collection: RDNet
  Config: upernet_rdnet_s_ade20k.py
  Metadata: {Parameters: 86200132, FLOPs: 1038755194368}
  Weights: hf://naver-ai/rdnet_upernet_ade20k_160k/rdnet_small/iter_160000.pth
  Results:
  - Task: Semantic Segmentation
    Dataset: ADE20K
    Metrics: {mIoU: 48.7, mIoU(ms+flip): 49.8}
- Name: upernet_rdnet_b_ade20k
  In Collection: RDNet
  Config: upernet_rdnet_b_ade20k.py
  Metadata: {Parameters: 126805596, FLOPs: 1186037555520}
  Weights: hf://naver-ai/rdnet_upernet_ade20k_160k/rdnet_base/iter_160000.pth
  Results:
  - Task: Semantic Segmentation
    Dataset: ADE20K
    Metrics: {mIoU: 49.6, mIoU(ms+flip): 50.5}
- Name: upernet_lcfnet_s_ade20k
  In Collection: LCFNet
  Config: upernet_lcfnet_s_ade20k.py
  Metadata: {Parameters: 49308100, FLOPs: 934810913792}
  Results:
  - Task: Semantic Segmentation
    Dataset: ADE20K
    Metrics: {}
- Name: upernet_lcfnet_l_ade20k
  In Collection: LCFNet
  Config: upernet_lcfnet_l_ade20k.py
  Metadata: {Parameters: 65696518, FLOPs: 997631764928}
  Results:
  - Task: Semantic Segmentation
    Dataset: ADE20K
    Metrics: {}
- Name: mask_rcnn_rdnet_t_1x_coco
  In Collection: RDNet
  Config: mask_rcnn_rdnet_t_1x_coco.py
  Metadata: {Parameters: 43367080, FLOPs: 277745243776}
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {box AP: 46.1, mask AP: 41.4}
- Name: mask_rcnn_rdnet_s_1x_coco
  In Collection: RDNet
  Config: mask_rcnn_rdnet_s_1x_coco.py
  Metadata: {Parameters: 69798632, FLOPs: 353204010304}
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {box AP: 48.2, mask AP: 43.0}
- Name: mask_rcnn_rdnet_b_1x_coco
  In Collection: RDNet
  Config: mask_rcnn_rdnet_b_1x_coco.py
  Metadata: {Parameters: 106561904, FLOPs: 491963494720}
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {box AP: 48.8, mask AP: 43.4}
- Name: mask_rcnn_rdnet_t_3x_coco
  In Collection: RDNet
  Config: mask_rcnn_rdnet_t_3x_coco.py
  Metadata: {Parameters: 43367080, FLOPs: 277745243776}
  Weights: hf://naver-ai/rdnet_mask_rcnn_coco_3x/rdnet_tiny/epoch_36.pth
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {box AP: 47.5, mask AP: 42.4}
- Name: cascade_mask_rcnn_rdnet_t_3x_coco
  In Collection: RDNet
  Config: cascade_mask_rcnn_rdnet_t_3x_coco.py
  Metadata: {Parameters: 81202282, FLOPs: 755996251776}
  Weights: hf://naver-ai/rdnet_cascade_mask_rcnn_coco_3x/rdnet_tiny/epoch_36.pth
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {box AP: 51.6, mask AP: 44.6}
- Name: cascade_mask_rcnn_rdnet_s_3x_coco
  In Collection: RDNet
  Config: cascade_mask_rcnn_rdnet_s_3x_coco.py
  Metadata: {Parameters: 107633834, FLOPs: 831455018304}
  Weights: hf://naver-ai/rdnet_cascade_mask_rcnn_coco_3x/rdnet_small/epoch_36.pth
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {box AP: 52.3, mask AP: 45.4}
- Name: cascade_mask_rcnn_rdnet_b_3x_coco
  In Collection: RDNet
  Config: cascade_mask_rcnn_rdnet_b_3x_coco.py
  Metadata: {Parameters: 144397106, FLOPs: 970214502720}
  Weights: hf://naver-ai/rdnet_cascade_mask_rcnn_coco_3x/rdnet_base/epoch_36.pth
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {box AP: 52.9, mask AP: 46.0}
- Name: mask_rcnn_lcfnet_s_1x_coco
  In Collection: LCFNet
  Config: mask_rcnn_lcfnet_s_1x_coco.py
  Metadata: {Parameters: 33763208, FLOPs: 240033259520}
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {}
- Name: cascade_mask_rcnn_lcfnet_s_3x_coco
  In Collection: LCFNet
  Config: cascade_mask_rcnn_lcfnet_s_3x_coco.py
  Metadata: {Parameters: 71598410, FLOPs: 718284267520}
  Results:
  - Task: Instance Segmentation
    Dataset: COCO
    Metrics: {}
- Name: rdnet_t_in1k
  In Collection: RDNet
  Config: rdnet_t_in1k.py
  Metadata: {Parameters: 23863008, FLOPs: 5032673424}
  Weights: hf://naver-ai/rdnet_tiny.nv_in1k
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 82.8}
- Name: rdnet_s_in1k
  In Collection: RDNet
  Config: rdnet_s_in1k.py
  Metadata: {Parameters: 50436448, FLOPs: 8706216840}
  Weights: hf://naver-ai/rdnet_small.nv_in1k
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 83.7}
- Name: rdnet_b_in1k
  In Collection: RDNet
  Config: rdnet_b_in1k.py
  Metadata: {Parameters: 87451096, FLOPs: 15358159296}
  Weights: hf://naver-ai/rdnet_base.nv_in1k
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 84.4}
- Name: rdnet_l_in1k
  In Collection: RDNet
  Config: rdnet_l_in1k.py
  Metadata: {Parameters: 186269632, FLOPs: 34675293792}
  Weights: hf://naver-ai/rdnet_large.nv_in1k
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 84.8}
- Name: rdnet_l_384_in1k
  In Collection: RDNet
  Config: rdnet_l_384_in1k.py
  Metadata: {Parameters: 186269632, FLOPs: 101894469632}
  Weights: hf://naver-ai/rdnet_large.nv_in1k_ft_in1k_384
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 85.8}
- Name: lcfnet_s_in1k
  In Collection: LCFNet
  Config: lcfnet_s_in1k.py
  Metadata: {Parameters: 28963440, FLOPs: 5575666688}
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 81.68}
- Name: lcfnet_m_in1k
  In Collection: LCFNet
  Config: lcfnet_m_in1k.py
  Metadata: {Parameters: 33506624, FLOPs: 7328877568}
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 82.63}
- Name: lcfnet_l_in1k
  In Collection: LCFNet
  Config: lcfnet_l_in1k.py
  Metadata: {Parameters: 51596432, FLOPs: 15266584576}
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 83.55}
- Name: lcf_resnext50_in1k
  In Collection: LCFNet
  Config: lcf_resnext50_in1k.py
  Metadata: {Parameters: 30138952, FLOPs: 5799194624}
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 80.89}
- Name: lcf_regnety_800mf_in1k
  In Collection: LCFNet
  Config: lcf_regnety_800mf_in1k.py
  Metadata: {Parameters: 9803848, FLOPs: 1038420992}
  Results:
  - Task: Image Classification
    Dataset: ImageNet-1k
    Metrics: {Top 1 Accuracy: 75.78}
- Name: lcf_resnet32_cifar100
  In Collection: LCFNet
  Config: lcf_resnet32_cifar100.py
  Metadata: {Parameters: 744560, FLOPs: 82334720}
  Results:
  - Task: Image Classification
    Dataset: CIFAR-100
    Metrics: {Top 1 Accuracy: 78.15}
- Name: lcf_resnet110_cifar100
  In Collection: LCFNet
  Config: lcf_resnet110_cifar100.py
  Metadata: {Parameters: 2039920, FLOPs: 220091392}
  Results:
  - Task: Image Classification
    Dataset: CIFAR-100
    Metrics: {Top 1 Accuracy: 83.12}
- Name: rdnet_t_cifar10
  In Collection: RDNet
  Config: rdnet_t_cifar10.py
  Metadata: {Parameters: 22832418, FLOPs: 5031643824}
  Results:
  - Task: Image Classification
    Dataset: CIFAR-10
    Metrics: {Top 1 Accuracy: 98.9}
- Name: rdnet_t_cifar100
  In Collection: RDNet
  Config: rdnet_t_cifar100.py
  Metadata: {Parameters: 22926108, FLOPs: 5031737424}
  Results:
  - Task: Image Classification
    Dataset: CIFAR-100
    Metrics: {Top 1 Accuracy: 90.4}
- Name: rdnet_t_flowers102
  In Collection: RDNet
  Config: rdnet_t_flowers102.py
  Metadata: {Parameters: 22928190, FLOPs: 5031739504}
  Results:
  - Task: Image Classification
    Dataset: Flowers-102
    Metrics: {Top 1 Accuracy: 98.6}
- Name: rdnet_t_cars
  In Collection: RDNet
  Config: rdnet_t_cars.py
  Metadata: {Parameters: 23026044, FLOPs: 5031837264}
  Results:
  - Task: Image Classification
    Dataset: Stanford Cars
    Metrics: {Top 1 Accuracy: 93.9}
- Name: rdnet_t_inat2018
  In Collection: RDNet
  Config: rdnet_t_inat2018.py
  Metadata: {Parameters: 31297830, FLOPs: 5040101104}
  Results:
  - Task: Image Classification
    Dataset: iNaturalist 2018
    Metrics: {Top 1 Accuracy: 77.0}
- Name: rdnet_t_inat2019
  In Collection: RDNet
  Config: rdnet_t_inat2019.py
  Metadata: {Parameters: 23873418, FLOPs: 5032683824}
  Results:
  - Task: Image Classification
    Dataset: iNaturalist 2019
    Metrics: {Top 1 Accuracy: 81.2}
- Name: rdnet_t_cub
  In Collection: RDNet
  Config: rdnet_t_cub.py
  Metadata: {Parameters: 23030208, FLOPs: 5031841424}
  Results:
  - Task: Image Classification
    Dataset: CUB-200
    Metrics: {}
- Name: rdnet_t_food101
  In Collection: RDNet
  Config: rdnet_t_food101.py
  Metadata: {Parameters: 22927149, FLOPs: 5031738464}
  Results:
  - Task: Image Classification
    Dataset: Food-101
    Metrics: {}
- Name: rdnet_t_aircraft
  In Collection: RDNet
  Config: rdnet_t_aircraft.py
  Metadata: {Parameters: 22926108, FLOPs: 5031737424}
  Results:
  - Task: Image Classification
    Dataset: FGVC Aircraft
    Metrics: {}
