use prost::Message;
use prost_types::field_descriptor_proto::Type;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=mrmq");
    println!("cargo::rerun-if-changed=apache");
    let has_server = std::env::var_os("CARGO_FEATURE_SERVER").is_some();
    let roots = ["mrmq/v1/peer.proto", "mrmq/v1/replica.proto", "apache/rocketmq/v2/messaging.proto"];
    let mut files = protox::compile(&roots[..if has_server { 3 } else { 2 }], ["."])?;
    let out_dir = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out_dir.join("descriptors.bin"), files.encode_to_vec())?;

    // On the wire, a nested message and a byte string are the same. Generating `Message` fields as
    // bytes lets a message be encoded once, by its producer, and never again.
    let messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
    for field in messages.flat_map(|message| &mut message.field) {
        if field.type_name() == ".mrmq.v1.Message" {
            field.set_type(Type::Bytes);
            field.type_name = None;
        }
    }

    tonic_prost_build::configure()
        .codec_path("crate::codec::Codec")
        .bytes(".")
        .btree_map(".")
        .boxed(".mrmq.v1.StoredMessage.origin")
        .type_attribute(".mrmq.v1.LayoutVersion", "#[derive(PartialOrd, Ord)]")
        .build_server(has_server)
        .build_transport(false)
        .compile_fds(files)?;
    Ok(())
}
