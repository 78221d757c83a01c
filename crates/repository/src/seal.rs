//! Encryption of a stream, in chunks of AES-256-GCM. A chunk's nonce holds its number and whether it is the last, so
//! none can be moved, dropped or added unnoticed.

use std::{
    io::{self, ErrorKind, Read, Write},
    num::NonZeroU32,
    sync::{Arc, Mutex, PoisonError},
};

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hmac, pbkdf2,
    rand::{SecureRandom, SystemRandom},
};

const MAGIC: &[u8] = b"ASHLAR\0";
const VERSION: u8 = 1;
const SALT_BYTES: usize = 32;
const TAG_BYTES: usize = 16;
const CHUNK_BYTES: usize = 64 << 10;
const ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();

#[derive(Clone)]
pub struct Passphrase {
    bytes: Arc<[u8]>,
    /// The last salt, and what it made of the passphrase. That is slow on purpose, and a log has thousands of files.
    stretched: Arc<Mutex<Option<Stretched>>>,
}

type Stretched = (Vec<u8>, hmac::Key);

impl Passphrase {
    /// None for an empty one.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        (!bytes.is_empty()).then(|| Self { bytes: bytes.into(), stretched: Arc::default() })
    }

    /// The first half of the salt goes into the slow step, and all of it into the key.
    fn key(&self, salt: &[u8]) -> hmac::Tag {
        let mut held = self.stretched.lock().unwrap_or_else(PoisonError::into_inner);
        let half = &salt[..SALT_BYTES / 2];
        let (_, stretched) = held.take().filter(|(last, _)| last == half).unwrap_or_else(|| {
            let mut bytes = [0; 32];
            pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, half, &self.bytes, &mut bytes);
            (Vec::new(), hmac::Key::new(hmac::HMAC_SHA256, &bytes))
        });
        hmac::sign(&held.insert((half.into(), stretched)).1, salt)
    }

    fn fresh_salt(&self) -> io::Result<[u8; SALT_BYTES]> {
        let mut salt = [0; SALT_BYTES];
        SystemRandom::new().fill(&mut salt).map_err(|_| io::Error::other("the kernel gives no random bytes"))?;
        if let Some((half, _)) = &*self.stretched.lock().unwrap_or_else(PoisonError::into_inner) {
            salt[..half.len()].copy_from_slice(half);
        }
        Ok(salt)
    }
}

/// Every file has its own salt, and so its own key.
struct Cipher {
    key: LessSafeKey,
    chunks: u64,
}

impl Cipher {
    fn new(passphrase: &Passphrase, salt: &[u8]) -> io::Result<Self> {
        let key = UnboundKey::new(&AES_256_GCM, passphrase.key(salt).as_ref());
        let key = key.map_err(|_| io::Error::other("the key has the wrong length"))?;
        Ok(Self { key: LessSafeKey::new(key), chunks: 0 })
    }

    fn next_nonce(&mut self, is_last: bool) -> Nonce {
        let mut nonce = [0; 12];
        nonce[3..11].copy_from_slice(&self.chunks.to_be_bytes());
        nonce[11] = is_last.into();
        self.chunks += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    fn open(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> bool {
        let nonce = self.next_nonce(is_last);
        let length = self.key.open_in_place(nonce, Aad::empty(), chunk).map(|plain| plain.len());
        chunk.truncate(length.unwrap_or(0));
        length.is_ok()
    }
}

/// Without [`Self::finish`], what it has written reads as cut short.
pub struct Sealer<W> {
    cipher: Cipher,
    chunk: Vec<u8>,
    sink: W,
}

impl<W: Write> Sealer<W> {
    pub fn new(passphrase: &Passphrase, mut sink: W) -> io::Result<Self> {
        let salt = passphrase.fresh_salt()?;
        sink.write_all(&[MAGIC, &[VERSION], &salt].concat())?;
        let mut sealer = Self { cipher: Cipher::new(passphrase, &salt)?, chunk: Vec::new(), sink };
        // An empty chunk, by which a reader tells a wrong passphrase from damage to the data.
        sealer.emit(false)?;
        Ok(sealer)
    }

    fn emit(&mut self, is_last: bool) -> io::Result<()> {
        let nonce = self.cipher.next_nonce(is_last);
        let sealed = self.cipher.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut self.chunk);
        sealed.map_err(|_| io::Error::other("cannot encrypt"))?;
        self.sink.write_all(&self.chunk)?;
        self.chunk.clear();
        Ok(())
    }

    /// The last chunk is the only short one, and may be empty.
    pub fn finish(mut self) -> io::Result<()> {
        self.emit(true)
    }
}

impl<W: Write> Write for Sealer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(CHUNK_BYTES - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..count]);
        if self.chunk.len() == CHUNK_BYTES {
            self.emit(false)?;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

/// Yields only bytes that are proven right, and ends only where the writer did.
pub struct Opener<R> {
    cipher: Cipher,
    chunk: io::Cursor<Vec<u8>>,
    is_over: bool,
    /// A chunk is lost, so the next would follow a hole.
    has_failed: bool,
    source: R,
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.into())
}

impl<R: Read> Opener<R> {
    pub fn new(passphrase: &Passphrase, mut source: R) -> io::Result<Self> {
        let mut header = Vec::new();
        source.by_ref().take((MAGIC.len() + 1 + SALT_BYTES + TAG_BYTES) as u64).read_to_end(&mut header)?;
        let (salt, proof) = match header.strip_prefix(MAGIC) {
            Some([VERSION, rest @ ..]) if rest.len() == SALT_BYTES + TAG_BYTES => rest.split_at(SALT_BYTES),
            Some([version, ..]) if *version > VERSION => {
                return Err(invalid(format!(
                    "its format, {version}, is from a newer Ashlar, or its header is damaged"
                )));
            }
            _ => return Err(invalid("its header is damaged")),
        };
        let mut cipher = Cipher::new(passphrase, salt)?;
        if !cipher.open(&mut proof.to_vec(), false) {
            return Err(invalid("the passphrase is not the one that it was encrypted with, or its header is damaged"));
        }
        Ok(Self { cipher, chunk: Default::default(), is_over: false, has_failed: false, source })
    }
}

impl<R: Read> Read for Opener<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 && !self.is_over {
            let mut chunk = std::mem::take(&mut self.chunk).into_inner();
            chunk.clear();
            let length = self.source.by_ref().take((CHUNK_BYTES + TAG_BYTES) as u64).read_to_end(&mut chunk)?;
            let is_last = length < CHUNK_BYTES + TAG_BYTES;
            let start = (self.cipher.chunks - 1) * CHUNK_BYTES as u64;
            self.has_failed = self.has_failed || !self.cipher.open(&mut chunk, is_last);
            if self.has_failed {
                return Err(invalid(format!("it is damaged or cut short after byte {start}")));
            }
            self.chunk = io::Cursor::new(chunk);
            self.is_over = is_last;
        }
        self.chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: usize = MAGIC.len() + 1 + SALT_BYTES + TAG_BYTES;
    const STORED: usize = CHUNK_BYTES + TAG_BYTES;

    fn seal(plain: &[u8]) -> Vec<u8> {
        seal_with(&Passphrase::new(b"open sesame").unwrap(), plain)
    }

    fn seal_with(passphrase: &Passphrase, plain: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::new();
        let mut sealer = Sealer::new(passphrase, &mut sealed).unwrap();
        sealer.write_all(plain).and_then(|()| sealer.finish()).unwrap();
        sealed
    }

    fn open(sealed: &[u8], passphrase: &str) -> Result<Vec<u8>, String> {
        let mut plain = Vec::new();
        let opener = Opener::new(&Passphrase::new(passphrase.as_bytes()).unwrap(), sealed);
        opener.and_then(|mut it| it.read_to_end(&mut plain)).map(|_| plain).map_err(|error| error.to_string())
    }

    #[test]
    fn every_change_to_a_sealed_file_is_found() {
        let plain: Vec<u8> = (0..2 * CHUNK_BYTES).map(|at| (at % 251) as u8).collect();
        let sealed = seal(&plain);
        assert_eq!(open(&sealed, "open sesame"), Ok(plain));

        let header = &sealed[..HEADER];
        let first = &sealed[HEADER..][..STORED];
        let second = &sealed[HEADER + STORED..][..STORED];
        let end = &sealed[HEADER + 2 * STORED..];
        let mut flipped = sealed.clone();
        flipped[HEADER + STORED + 9] ^= 1;
        for (damaged, expected) in [
            (flipped, "after byte 65536"),
            ([header, first, second].concat(), "after byte 131072"),
            ([header, second, first, end].concat(), "after byte 0"),
            ([header, first, end].concat(), "after byte 65536"),
            ([&sealed, &b"x"[..]].concat(), "after byte 131072"),
            (header[..20].to_vec(), "its header is damaged"),
            ([MAGIC, &[2]].concat(), "from a newer Ashlar"),
        ] {
            let message = open(&damaged, "open sesame").unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
        assert!(open(&sealed, "open barley").unwrap_err().contains("the passphrase is not the one"));
    }

    #[test]
    fn nothing_is_read_past_a_damaged_chunk() {
        let passphrase = Passphrase::new(b"open sesame").unwrap();
        let mut sealed = seal_with(&passphrase, &vec![7; 2 * CHUNK_BYTES]);
        sealed[HEADER] ^= 1;
        let mut opener = Opener::new(&passphrase, &sealed[..]).unwrap();
        assert!((0..4).all(|_| opener.read(&mut [0; 8]).is_err()));
    }

    #[test]
    fn no_two_files_share_a_key() {
        let passphrase = Passphrase::new(b"open sesame").unwrap();
        let [first, second] = [(); 2].map(|()| seal_with(&passphrase, b"same"));
        assert_ne!(first[HEADER..], second[HEADER..]);
        assert_eq!(open(&second, "open sesame"), Ok(b"same".to_vec()));
    }

    /// Made from the manual's description, with another library.
    #[test]
    fn the_first_format_opens() {
        let sealed = hex::decode(concat!(
            "4153484c41520001000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f",
            "93d6cfaf931715af704dc00cdb5ef892e54f897fa0b773c484256923f182fef908e76cd915f5a2a39352cf50"
        ))
        .unwrap();
        assert_eq!(open(&sealed, "open sesame"), Ok(b"first format".to_vec()));
    }
}
