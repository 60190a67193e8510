//! Which kubelets a cluster takes.

use gpucloud_common::text::quoted;
use gpucloud_state::image_name;
use gpucloud_state::store::ImageChoice;

/// Kubernetes's policy on version skew.
const MAX_MINORS_BEHIND: u32 = 3;

fn minor(version: &str) -> Option<u32> {
    version.strip_prefix("1.")?.split('.').next()?.parse().ok()
}

/// `cluster` is its API server's version.
pub fn check_skew(image: &ImageChoice, cluster: &str) -> Result<(), String> {
    let (name, own) = (image_name(&image.key), image.manifest.as_ref().map_or("", |it| &it.kubernetes_version));
    match minor(own).zip(minor(cluster)) {
        Some((own, cluster)) if own <= cluster && cluster - own <= MAX_MINORS_BEHIND => Ok(()),
        _ => Err(format!(
            "version skew: the image {name} has Kubernetes {}, and the cluster {}. A node can be up to {MAX_MINORS_BEHIND} \
             minor versions older, and not newer; see `gpucloudd image build --set kubernetes=VERSION`",
            quoted(own),
            quoted(cluster)
        )),
    }
}

#[cfg(test)]
mod tests {
    use gpucloud_api::v1::Manifest;

    use super::*;

    #[test]
    fn a_node_may_be_three_minor_versions_behind_and_none_ahead() {
        let manifest = Some(Manifest { kubernetes_version: "1.34.3".into(), ..Manifest::default() });
        let image = ImageChoice { key: "kubernetes".into(), manifest };
        let taken =
            ["1.33.9", "1.34.0", "1.37.1+k3s1", "1.38.0", "2.34.0", ""].map(|it| check_skew(&image, it).is_ok());
        assert_eq!(taken, [false, true, true, false, false, false]);
    }
}
