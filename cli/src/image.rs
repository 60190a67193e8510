//! `gcloudctl image`.

use std::fs;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use gpucloud_api::images::BuiltImage;
use gpucloud_api::v1::image::Source;
use gpucloud_api::v1::image_service_client::ImageServiceClient;
use gpucloud_api::v1::manifest::{Driver, Firmware};
use gpucloud_api::v1::upload_header::Kind;
use gpucloud_api::v1::user::Role;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::text::quoted;
use gpucloud_common::units::format_mib;
use gpucloud_common::{ids, invalid, paths};

use crate::error::{Exit, Result};
use crate::output::{self, Fields, Show};
use crate::session::Session;
use crate::{tenant, upload};

#[derive(Clone, Copy, ValueEnum)]
pub enum FirmwareChoice {
    Bios,
    Uefi,
}

#[derive(Args)]
pub struct Audience {
    /// Offer it to all tenants, in place of any public image of its name; for operators
    #[arg(long)]
    public: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the tenant's images and the public ones
    #[command(visible_alias = "ls")]
    List,
    /// Show an image and its manifest
    Get {
        image: String,
        /// Print its packages instead, one a line
        #[arg(long)]
        packages: bool,
    },
    /// Make an image of a stopped VM's root disk, without the credentials in its users' homes
    Create {
        name: String,
        #[arg(long, value_name = "VM")]
        from_vm: String,
        /// Copy the disk as it is; whoever may use the image can then read those credentials
        #[arg(long)]
        keep_credentials: bool,
        #[command(flatten)]
        audience: Audience,
    },
    /// Upload an image that `gpucloudd image build` has built on this machine
    Push {
        /// Its name there
        built: String,
        /// Its name in the cloud [default: the same]
        #[arg(long)]
        name: Option<String>,
        /// Where built images are kept [default: $GPUCLOUD_IMAGE_CACHE or ~/.cache/gpucloud/images]
        #[arg(long, value_name = "DIR")]
        image_cache: Option<PathBuf>,
        #[command(flatten)]
        audience: Audience,
    },
    /// Upload a distribution's cloud image, in qcow2 or raw
    #[command(allow_missing_positional = true)]
    Import {
        /// [default: after the file]
        name: Option<String>,
        file: PathBuf,
        /// The same as NAME
        #[arg(long = "name", conflicts_with = "name", value_name = "NAME")]
        name_flag: Option<String>,
        /// What it boots through [default: bios if its first sector has boot code]
        #[arg(long)]
        firmware: Option<FirmwareChoice>,
        #[command(flatten)]
        audience: Audience,
    },
    /// Delete an image; VMs that were made from it go on working
    #[command(visible_alias = "rm")]
    Delete { image: String },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::List => output.list(
            &list!(client, ImageServiceClient.list_images, ListImagesRequest, images).await?,
            "There is no image.",
        ),
        Command::Get { image, packages: false } => output.one(&get(session, &image).await?),
        Command::Get { image, packages: true } => {
            let packages = get(session, &image).await?.manifest.unwrap_or_default().packages;
            let lines = String::from_iter(packages.iter().map(|package| format!("{package}\n")));
            output.json_or(&packages, || output::write(gpucloud_common::text::printable(&lines).as_bytes()))
        }
        Command::Create { name, from_vm: vm, keep_credentials, audience } => {
            let copy = async {
                let replies =
                    call!(client, ImageServiceClient.capture_vm, CaptureVmRequest { vm, keep_credentials }).await?;
                eprintln!("Copying its disk.");
                let Uploaded { ticket, left_out } = upload::reply(replies).await?;
                if !left_out.is_empty() {
                    eprintln!(
                        "These files may hold credentials, and are left out of the image (see --keep-credentials):"
                    );
                    left_out.iter().for_each(|path| eprintln!("  {path}"));
                }
                Ok(ticket)
            };
            create(session, name, audience, copy).await
        }
        Command::Push { built, name, image_cache, audience } => {
            let cache = image_cache.map_or_else(paths::image_cache, Ok)?;
            let found = fs::read(BuiltImage::path_in(&cache, &built)).ok();
            let image: BuiltImage = found.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
                invalid!("{} has no image {}; `gpucloudd image build` makes one", cache.display(), quoted(&built))
            })?;
            let files = image
                .parts()
                .iter()
                .map(|part| upload::open(&BuiltImage::part_in(&cache, part)))
                .collect::<Result<_>>()?;
            create(
                session,
                name.unwrap_or(built),
                audience,
                upload::send(session, Kind::Parts, Some(image.manifest), files),
            )
            .await
        }
        Command::Import { name, file, name_flag, firmware, audience } => {
            let after_file = || ids::nearest_name(&file.file_stem()?.to_string_lossy());
            let name = name.or(name_flag).or_else(after_file).unwrap_or_default();
            let manifest = firmware.map(|choice| match choice {
                FirmwareChoice::Bios => Firmware::Bios,
                FirmwareChoice::Uefi => Firmware::Uefi,
            });
            let manifest = manifest.map(|firmware| Manifest { firmware: firmware.into(), ..Manifest::default() });
            create(session, name, audience, upload::send(session, Kind::Disk, manifest, vec![upload::open(&file)?]))
                .await
        }
        Command::Delete { image } => {
            output.confirm(&format!("delete the image {}", get(session, &image).await?.name))?;
            output.json_or(&call!(client, ImageServiceClient.delete_image, DeleteImageRequest { image }).await?, || {
                Ok(())
            })
        }
    }
}

pub async fn get(session: &Session, image: &str) -> Result<Image> {
    Ok(call!(session.client, ImageServiceClient.get_image, GetImageRequest { image: image.to_owned() }).await?)
}

/// The cloud checks the name and the role too, but only after all of the bytes.
async fn create(
    session: &Session,
    name: String,
    Audience { public }: Audience,
    ticket: impl Future<Output = Result<String>>,
) -> Result {
    ids::check_name("image", &name)?;
    if public && tenant::get(session, String::new()).await?.role() != Role::Operator {
        return Err(Exit::Denied.because("only an operator can make a public image"));
    }
    if !public && get(session, &name).await.is_ok() {
        Err(invalid!("the image {name} already exists; choose another name, or delete it first"))?;
    }
    let request = CreateImageRequest { name, ticket: ticket.await?, public };
    session.output.one(&call!(session.client, ImageServiceClient.create_image, request).await?)
}

fn size(mib: u32) -> String {
    if mib == 0 { String::new() } else { format_mib(mib) }
}

impl Show for Image {
    fn row(&self) -> Fields {
        let manifest = self.manifest.clone().unwrap_or_default();
        let source = match self.source() {
            _ if self.forbidden => "forbidden: not open source".to_owned(),
            Source::Recipe => "built at first use".to_owned(),
            source if self.copies == 0 => format!("{}, but on no host", source.as_str_name().to_lowercase()),
            source => source.as_str_name().to_lowercase(),
        };
        let driver = match manifest.driver() {
            Driver::NoDriver => String::new(),
            driver => format!("{} {}", driver.as_str_name().to_lowercase(), manifest.driver_version),
        };
        vec![
            ("Name", self.name.clone()),
            ("Owner", if self.public { "public".to_owned() } else { self.owner.clone() }),
            ("Source", source),
            ("Size", size(self.size_mib)),
            ("Driver", driver.trim().to_owned()),
            ("CUDA", manifest.cuda_version),
            ("Kubernetes", manifest.kubernetes_version),
            ("Serves", manifest.generations.join(", ")),
        ]
    }

    fn details(&self) -> Fields {
        let manifest = self.manifest.clone().unwrap_or_default();
        let only_if = |condition: bool, text: String| if condition { text } else { String::new() };
        let more = vec![
            ("Id", self.id.clone()),
            ("Digest", self.digest.clone()),
            ("Least disk", size(self.min_disk_mib)),
            ("Boots through", only_if(manifest.has_firmware(), manifest.firmware().as_str_name().to_owned())),
            ("Closed software", only_if(manifest.proprietary, "yes".to_owned())),
            (
                "Packages",
                only_if(!manifest.packages.is_empty(), format!("{}; --packages lists them", manifest.packages.len())),
            ),
            ("Hosts that have it", only_if(self.copies > 0, self.copies.to_string())),
            ("Age", output::age(self.create_time)),
        ];
        [self.row(), more].concat()
    }
}
