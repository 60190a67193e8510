//! tonic's Protobuf codec with smaller buffers. Its own take 16 KiB for each call, and for as long as a host is linked.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::{BufferSettings, Codec};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

/// Most messages fit, and a buffer grows for one that does not.
const FIRST_BYTES: usize = 512;
/// As tonic has it.
const BYTES_BEFORE_YIELDING: usize = 32 << 10;

#[derive(Default)]
pub struct Lean<Out, In>(PhantomData<(Out, In)>);

impl<Out: Message + 'static, In: Message + Default + 'static> Codec for Lean<Out, In> {
    type Encode = Out;
    type Decode = In;
    type Encoder = ProstEncoder<Out>;
    type Decoder = ProstDecoder<In>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<Out, In>::raw_encoder(BufferSettings::new(FIRST_BYTES, BYTES_BEFORE_YIELDING))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<Out, In>::raw_decoder(BufferSettings::new(FIRST_BYTES, BYTES_BEFORE_YIELDING))
    }
}
