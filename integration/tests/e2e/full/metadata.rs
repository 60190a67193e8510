//! Tests the tools of other clouds in a guest, whose metadata service has some of those clouds' paths.

use gpucloud_integration::{Cloud, Sandbox};

const GOOGLE: &str = "import google.auth; credentials, _ = google.auth.default(); print(credentials.client_id)";
const BOTO: &str =
    "import boto3; print(boto3.client('s3').generate_presigned_url('get_object', {'Bucket': 'data', 'Key': 'x'}))";

#[test]
fn the_tools_of_aws_and_google_use_the_users_own_credentials_and_no_made_up_region() {
    let sandbox = Sandbox::enter();
    sandbox.copy_image("cloud-tools", "cache");
    let cloud = Cloud::emulated(sandbox, "--no-egress");
    cloud.ctl("image push cloud-tools --image-cache cache --name tools").ok();
    cloud.ctl("vm create box --image tools --memory 1G").ok();
    let python = |program: &str| cloud.ssh("box", &format!("python3 -c \"{program}\""));
    python(GOOGLE).fails(1, "DefaultCredentialsError");
    python(BOTO).fails(1, "NoCredentialsError");

    let sign_in = r#"mkdir -p .aws .config/gcloud
        printf '[default]\naws_access_key_id=MINE\naws_secret_access_key=hush\n' >.aws/credentials
        echo '{"type": "authorized_user", "client_id": "mine", "client_secret": "hush", "refresh_token": "hush"}' \
            >.config/gcloud/application_default_credentials.json"#;
    cloud.ssh("box", sign_in).ok();
    assert_eq!(python(GOOGLE).ok(), "mine");
    for url in [python(BOTO).ok(), cloud.ssh("box", "aws s3 presign s3://data/x").ok()] {
        assert!(url.contains("amazonaws.com/x?") && url.contains("MINE") && !url.contains("gpuclou"), "{url}");
    }
    // Google's library for Go takes the usual address of this name as proof that it runs on GCE.
    assert!(!cloud.ssh("box", "getent hosts metadata.google.internal").ok().contains("169.254.169.254"));
}
